// Which of the user's lines hold the memory. This groups the stacks, and `_holders.py` words them.
//
// PyTorch's own way to read a stack also resolves its C++ frames, which can take a minute.
#pragma once

#include <map>
#include <string_view>
#include <typeinfo>

#include "history.hpp"

namespace vralloc_torch {

struct PythonFrame {
  void *code;
  int instruction;
  auto operator<=>(const PythonFrame &) const = default;
};

struct HeldByStack {
  const PythonFrame *frames;  // The innermost first.
  size_t depth, bytes, blocks;
};

// It takes the GIL, so no lock may be held. It is set only if `StackPrefix` suits this PyTorch.
inline void (*holder_namer)(const HeldByStack *stacks, size_t count, char *text, size_t room);

// How `torch::CapturedTraceback` begins. It keeps its frames private.
struct StackPrefix : c10::GatheredContext {
  std::vector<PythonFrame> frames;
};

inline std::vector<PythonFrame> python_frames(const c10::GatheredContext &stack) {
  if (std::string_view(typeid(stack).name()) != "N5torch17CapturedTracebackE") return {};
  return reinterpret_cast<const StackPrefix &>(stack).frames;
}

// A line for the out-of-memory message, or nothing if stacks cannot be read.
inline std::string name_holders(History &history, DeviceIndex device) {
  if (!holder_namer) return "";
  if (!history.enabled()) return "\nTo see which lines hold memory, call torch.cuda.memory._record_memory_history() early.";
  // The stacks keep their code objects alive until the namer has read them.
  const std::vector<History::Live> blocks = history.live_on(device);
  std::map<std::vector<PythonFrame>, HeldByStack> by_frames;
  for (const History::Live &block : blocks) {
    if (!block.stack) continue;
    HeldByStack &held = by_frames[python_frames(*block.stack)];
    held.bytes += block.bytes;
    ++held.blocks;
  }
  std::vector<HeldByStack> stacks;
  for (const auto &[frames, held] : by_frames) {
    stacks.push_back({frames.data(), frames.size(), held.bytes, held.blocks});
  }
  char text[2048] = "";
  if (!stacks.empty()) holder_namer(stacks.data(), stacks.size(), text, sizeof text);
  return text;
}

}  // namespace vralloc_torch
