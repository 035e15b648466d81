"""Save a tiny pipeline with random weights, to try the app with no GPU and no download.

It is of the same class as the app's real model, and its images are noise.
"""

import argparse
import string

import torch
from diffusers import AutoencoderKL, LatentConsistencyModelPipeline, LCMScheduler, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

TEXT_WIDTH = 64


def tiny_pipeline() -> LatentConsistencyModelPipeline:
    """Return a pipeline with a text encoder, a UNet and a VAE of a few layers each."""
    torch.manual_seed(0)
    letters = [letter + ending for letter in string.ascii_lowercase for ending in ("", "</w>")]
    vocab = {token: number for number, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    text_config = CLIPTextConfig(
        vocab_size=len(vocab),
        hidden_size=TEXT_WIDTH,
        intermediate_size=4 * TEXT_WIDTH,
        num_hidden_layers=12,
        bos_token_id=0,
        eos_token_id=1,
    )
    unet = UNet2DConditionModel(
        block_out_channels=(32, 32, 64),
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        layers_per_block=1,
        cross_attention_dim=TEXT_WIDTH,
        time_cond_proj_dim=32,
    )
    # With four blocks, an image is 8 times the size of its latents, as in the real model.
    vae = AutoencoderKL(
        block_out_channels=(4, 4, 8, 8),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=4,
        mid_block_add_attention=False,
    )
    return LatentConsistencyModelPipeline(
        tokenizer=CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77),
        text_encoder=CLIPTextModel(text_config),
        unet=unet,
        vae=vae,
        scheduler=LCMScheduler(steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="where to save the pipeline")
    folder = parser.parse_args().folder
    tiny_pipeline().save_pretrained(folder)
    print(f"Saved. Now run: MODEL={folder} python app.py")
