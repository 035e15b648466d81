# gpu-dash: memory_mb=20GB priority=high time_limit=2h
echo "$CUDA_VISIBLE_DEVICES"
