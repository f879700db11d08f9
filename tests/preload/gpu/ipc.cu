// `ipc COMMAND` exports blocks to a shell command, which runs `ipc` with no argument to open them.
#include "common.cuh"

struct Message {
    cudaIpcMemHandle_t handle;
    size_t bytes;
    char value;
};

static int open_blocks() {
    for (Message message; std::fread(&message, sizeof message, 1, stdin) == 1;) {
        void *block;
        MUST(cudaIpcOpenMemHandle(&block, message.handle, cudaIpcMemLazyEnablePeerAccess));
        SHOW(holds(block, message.bytes, message.value));
        fill(block, message.bytes, message.value + 1);
        MUST(cudaIpcCloseMemHandle(block));
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc == 1) return open_blocks();
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    for (char round = 0; round < 2; round++) {
        std::vector<char *> blocks;
        std::vector<Message> messages;
        // The second of two small blocks lies inside the driver's page, after the first.
        for (size_t bytes : {size_t(1000), size_t(1000), 3 * MiB}) {
            MUST(cudaFree(device_block(bytes)));
            blocks.push_back(device_block(bytes));
            messages.push_back({{}, bytes, char(50 * round + 10 * blocks.size())});
            fill(blocks.back(), bytes, messages.back().value);
            MUST(cudaIpcGetMemHandle(&messages.back().handle, blocks.back()));
        }
        FILE *importer = popen(argv[1], "w");
        std::fwrite(messages.data(), sizeof(Message), messages.size(), importer);
        MUST(pclose(importer));
        for (size_t i = 0; i < blocks.size(); i++) {
            SHOW(holds(blocks[i], messages[i].bytes, messages[i].value + 1));
            MUST(cudaFree(blocks[i]));
        }
    }
}
