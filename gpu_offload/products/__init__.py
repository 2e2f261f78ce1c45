"""Our matmul under llama.cpp, for every quantised matrix that stays on the CPU."""
