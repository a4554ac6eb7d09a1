# Training arguments for stock_dpo.py and stock_grpo.py under torchrun on a CPU: pass --config.
use_cpu: true
ddp_backend: gloo
bf16: false
report_to: tensorboard
