"""One machine that runs llama.cpp: its flags, memory and speed, in closed form. Nothing here runs the engine."""
