"""Recording how a GGUF file routes, through llama.cpp. It needs no torch."""
