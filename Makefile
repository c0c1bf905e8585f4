PYTHON ?= python3
BIN := .venv/bin
JOBS ?= table --quick --steps 2 --rounds 1

.PHONY: demo test benchmark gpu

demo: .venv/installed
	$(BIN)/tutelage demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

benchmark: .venv/installed
	$(BIN)/python -m benchmarks $(JOBS)

gpu: .venv/installed
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "There is no GPU."'
	$(BIN)/pytest
	$(BIN)/python -m benchmarks sft-full sft-lora t5-lora dpo-lora grpo pretrain qlora-3b forecasts serve

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,deepspeed,qlora,serve]'
	touch $@
