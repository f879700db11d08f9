// It uses no name of vralloc's or PyTorch's, so only the link can install the allocator.
int run_check(const char* name);

int main(int count, char** arguments) { return count == 2 ? run_check(arguments[1]) : 2; }
