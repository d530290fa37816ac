"""What vLLM, SGLang, Megatron and llama.cpp write, each read as its source lays it out."""
