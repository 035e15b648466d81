"""Works out which calls make models and tensors, and which of those are on CUDA."""

from __future__ import annotations

import re

from .machine import Machine
from .records import Call
from .values import (
    UNKNOWN,
    Class,
    Collection,
    Constant,
    Function,
    Member,
    Object,
    Value,
    alternatives,
    depends_on_input,
    derive,
    known_items,
    name_of,
)

_DEVICE = "<device>"
_CUDA, _CPU, _PARTLY = Constant("cuda"), Constant("cpu"), Constant("partly on cuda")
_FILE_LOADERS = ("torch.load", "safetensors.torch.load_file")
_LOADER = re.compile(
    r"\.(from_pretrained|from_single_file|load_from_checkpoint|from_hparams)$"
    r"|^(transformers\.pipeline|torch\.hub\.load|torch\.jit\.load|(whisper|whisperx)\.load_model|clip\.load"
    r"|sentence_transformers\.(SentenceTransformer|CrossEncoder)|ultralytics\.YOLO|TTS\.api\.TTS|vllm\.LLM"
    r"|faster_whisper\.WhisperModel|llama_cpp\.Llama|open_clip\.create_model\w*)$"
)
_STARTS_CUDA = re.compile(
    r"torch\.cuda\.(init|set_device|ipc_collect|current_stream|default_stream|get_rng_state)"
)
_NOT_WEIGHTS = re.compile(r"tokeni[sz]er|processor|config|scheduler|extractor", re.IGNORECASE)
_MODEL_LIBRARIES = ("torch.nn.", "transformers.", "diffusers.", "peft.", "pytorch_lightning.", "lightning.")
_WRAPPERS = {"torch.compile", "torch.compile()", "torch.no_grad()", "torch.inference_mode()"}
_TENSOR_FUNCTION = re.compile(
    r"torch\.(nn\.functional\.\w+|\w*Tensor|(as_)?tensor|from_numpy|(zeros|ones|empty|full|rand|randn|randint)(_like)?"
    r"|arange|linspace|eye|cat|stack|matmul|einsum|softmax|sigmoid|argmax|mean|sum|clamp|where|operator)"
)
_TENSOR_METHOD = re.compile(
    r"__getitem__|abs|argmax|clamp|clip|clone|contiguous|detach|div|flatten|float|half|bfloat16|long|matmul"
    r"|mean|mul|permute|reshape|sigmoid|softmax|(un)?squeeze|sub|sum|t|transpose|view"
)
_TENSOR_ATTRIBUTES = {"T", "data", "logits", "last_hidden_state", "pooler_output", "sequences"}
_TENSOR_READERS = {"cpu", "item", "numpy", "tolist"}
_SELF_METHODS = {"eval", "train", "half", "float", "bfloat16", "requires_grad_", "merge_and_unload"}
_COMPUTING_METHOD = re.compile(
    r"forward|generate|predict|transcribe|translate|infer|inference|encode(_image|_text|_prompt)?|get_\w+_features"
)


def _is_loader(call: Call) -> bool:
    return bool(_LOADER.search(call.name)) and not _NOT_WEIGHTS.search(".".join(call.name.split(".")[-2:]))


def loads_weights(call: Call) -> bool:
    if call.name.startswith("?") and call.method != "load_state_dict":  # It may be a tokenizer's class.
        return False
    if call.name in _FILE_LOADERS:  # A file that a visitor chooses may hold any data.
        return isinstance(call.arguments.get(0, "f"), Constant)
    is_given_a_model = getattr(call.arguments.get(1, "model"), "kind", "") == "model"
    return (_is_loader(call) and not is_given_a_model) or call.method == "load_state_dict"


def starts_cuda(call: Call) -> bool:
    """Return whether the call initialises CUDA in a way that `spaces` does not fake."""
    return bool(_STARTS_CUDA.fullmatch(call.name))


def is_model_class(cls: Class) -> bool:
    return any(
        base.startswith(_MODEL_LIBRARIES) and not _NOT_WEIGHTS.search(base) for base in cls.library_bases
    )


def _device_of(value: Value) -> Value:
    return value.slots.get(_DEVICE, UNKNOWN) if isinstance(value, Object) else UNKNOWN


def is_cuda_tensor(value: Value) -> bool:
    """Return whether the value is surely a tensor on CUDA."""
    tensors = [_tensor_behind(each) for each in alternatives(value)]
    return all(tensor is not None and _device_of(tensor) == _CUDA for tensor in tensors)


def _tensor_behind(value: Value) -> Object | None:
    if isinstance(value, Member) and _TENSOR_ATTRIBUTES.issuperset(value.path):
        value = value.owner
    return value if isinstance(value, Object) and value.kind == "tensor" else None


def _as_device(value: Value | None, call: Call) -> Value:
    """Return "cuda" or "cpu" as a constant if the value surely names that kind of device, or else unknown."""
    found = {_one_device(each, call) for each in alternatives(value or UNKNOWN)}
    return found.pop() if len(found) == 1 else UNKNOWN


def _one_device(value: Value, call: Call) -> Value:
    match value:
        case Constant(str(name)) if name.partition(":")[0] in ("cuda", "cpu"):
            return Constant(name.partition(":")[0])
        case Constant(int(index)) if not isinstance(index, bool):
            return _CUDA if index >= 0 else _CPU
        case Member(owner, ("device",)) if call.place.gpu_call or not call.place.handler:
            return _device_of(owner)  # In a plain handler, weights on CUDA say that they are on the CPU.
    return UNKNOWN


def result_of(machine: Machine, call: Call) -> Value | None:
    """Return the result of a call, or None if it is not about tensors. Note on `call` how it uses CUDA."""
    if call.name == "torch.device":
        return _as_device(call.arguments.get(0), call)
    if call.name in _WRAPPERS:
        return call.arguments.get(0)
    if call.path and call.method in ("to", "cuda", "cpu"):
        return _move(machine, call)
    if _is_loader(call):
        return _load(call)
    if call.name in _FILE_LOADERS:
        call.moves_to_cuda = _as_device(call.arguments.get(1, "map_location", "device"), call) == _CUDA
    elif _TENSOR_FUNCTION.fullmatch(call.name):
        return _tensor_function(call)
    elif isinstance(call.owner, Object) and not isinstance(call.owner, Collection):
        return _tensor_method(call, call.owner) or _model_method(call, call.owner)
    return None


def _load(call: Call) -> Object:
    device = _as_device(call.arguments.get(None, "device", "device_map"), call)
    call.moves_to_cuda = device == _CUDA and not call.name.startswith(("faster_whisper", "whisperx"))
    if not call.moves_to_cuda:
        parts = (getattr(value, "owner", value) for value in call.arguments.values())
        device = _PARTLY if any(_device_of(part) == _CUDA for part in parts) else UNKNOWN
    cls = call.owner if isinstance(call.owner, Class) else None
    origin = "remote code" if "trust_remote_code" in call.arguments.keywords else call.name
    return Object(origin, "model", cls, slots={_DEVICE: device})


def _tensor(device: Value, call: Call) -> Object:
    is_input = any(map(depends_on_input, [call.owner, *call.arguments.values()]))
    return Object("torch.Tensor", "tensor", is_input=is_input, slots={_DEVICE: device})


def _move(machine: Machine, call: Call) -> Value:
    """Follow `.to`, `.cuda` or `.cpu`, which move a model in place and copy a tensor."""
    owner, given = call.owner, call.arguments.get(0, "device")
    device = _as_device(given if call.method == "to" else Constant(call.method), call)
    call.moves_to_cuda = device == _CUDA
    if call.method == "to" and (given is None or name_of(given).startswith("torch.")) and device == UNKNOWN:
        return owner if len(call.path) == 1 else UNKNOWN  # Only the type of its numbers changes.
    if isinstance(owner, Object) and owner.kind != "tensor" and not isinstance(owner, Collection):
        moved = _move_model(machine, call, owner, device)
        if owner.kind or machine.trace.is_shared(owner):
            return moved
    elif isinstance(owner, Object) and _device_of(owner) == _CUDA and device == _CPU:
        call.cuda_operands = [owner]
    return _tensor(device, call)


def _move_model(machine: Machine, call: Call, model: Object, device: Value) -> Value:
    call.owner_was_on_cuda = _device_of(model) in (_CUDA, _PARTLY)
    if len(call.path) == 1:
        machine.memory.write(model, _DEVICE, device)
        return model
    if device != _device_of(model):
        machine.memory.write(model, _DEVICE, _PARTLY)
    return UNKNOWN


def _tensor_function(call: Call) -> Object:
    items = [item for value in call.arguments.positional for item in known_items(value) or [value]]
    call.cuda_operands = list(filter(None, map(_tensor_behind, filter(is_cuda_tensor, items))))
    if "device" not in call.arguments.keywords:
        return _tensor(_CUDA if call.cuda_operands else UNKNOWN, call)
    device = _as_device(call.arguments.keywords["device"], call)
    call.moves_to_cuda = device == _CUDA
    return _tensor(device, call)


def _tensor_method(call: Call, owner: Object) -> Value | None:
    is_tensor = owner.kind == "tensor" and _TENSOR_ATTRIBUTES.issuperset(call.path[:-1])
    gives_tensor = _TENSOR_METHOD.fullmatch(call.method)
    if not (is_tensor and call.path and (gives_tensor or call.method in _TENSOR_READERS)):
        return None
    call.cuda_operands = [owner] if _device_of(owner) == _CUDA else []
    return _tensor(_device_of(owner), call) if gives_tensor else derive(owner)


def _model_method(call: Call, model: Object) -> Value | None:
    *parts, method = call.path or ("forward",)
    if method in _SELF_METHODS and not parts:
        return model
    if (
        _device_of(model) != _CUDA
        or _NOT_WEIGHTS.search(".".join(parts))
        or not _COMPUTING_METHOD.fullmatch(method)
    ):
        return None
    call.cuda_operands = [model]
    takes_tensors = call.arguments.rest or any(map(is_cuda_tensor, call.arguments.values()))
    return _tensor(_CUDA, call) if takes_tensors and not parts and _returns_tensors(model, method) else None


def _returns_tensors(model: Object, method: str) -> bool:
    """Return whether a method leaves its results on the model's device. A pipeline gives text or images."""
    if model.origin.startswith("transformers.") and model.origin.endswith(".from_pretrained"):
        return method in ("forward", "generate") or method.endswith("_features")
    own = model.cls and model.cls.find("forward")
    is_own_module = isinstance(own, Function) and own.attributes.isdisjoint(
        _TENSOR_READERS | {"to", "decode"}
    )
    return method == "forward" and (is_own_module or model.origin.startswith("torch.nn."))
