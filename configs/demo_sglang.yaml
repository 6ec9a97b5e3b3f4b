# The demo on an SGLang server, generating one step ahead of training.
# `make sglang-cpu` builds the environment below; on GPUs, name one with `pip install "sglang==1.0.*"`.
extends: demo.yaml
rollout:
  engine: sglang
  max_staleness: 1
  sglang:
    python: ../.venv-sglang/bin/python
    placement: separate
run:
  dir: ../runs/demo-sglang
