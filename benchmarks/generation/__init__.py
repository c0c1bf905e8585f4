"""The generation jobs: seconds for a batch of prompts, beside vLLM, llama.cpp, CTranslate2 and transformers."""
