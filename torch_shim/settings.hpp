// The environment's variables, vralloc's options, and the settings that have no effect under vralloc.
#pragma once

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string_view>

#include "client.hpp"
#include "common.hpp"

namespace vralloc_torch {

inline bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

inline std::string without_spaces(std::string text) {
  std::erase_if(text, [](unsigned char letter) { return std::isspace(letter); });
  return text;
}

// In lower case and with no spaces. Empty if it is not set.
inline std::string word_in(const char *variable) {
  const char *const value = std::getenv(variable);
  std::string word = without_spaces(value ? value : "");
  for (char &letter : word) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return word;
}

inline bool means_no(std::string_view word) { return is_one_of(word, {"0", "false", "no", "off"}); }
inline bool means_yes(std::string_view word) { return is_one_of(word, {"1", "true", "yes", "on"}); }

inline void check_word(bool is_known, const char *variable, const char *choices) {
  TORCH_CHECK(is_known, variable, " must be ", choices, ", not '", std::getenv(variable), "'");
}

inline bool is_verbose() {
  const std::string word = word_in("VRALLOC_TORCH");
  check_word(word.empty() || means_yes(word) || means_no(word) || word == "verbose", "VRALLOC_TORCH",
             "1, 0 or verbose");
  return word == "verbose";
}

inline bool is_pinned_memory_wanted() {
  const std::string word = word_in("VRALLOC_TORCH_PINNED");
  check_word(word.empty() || means_yes(word) || means_no(word), "VRALLOC_TORCH_PINNED", "1 or 0");
  return means_yes(word);
}

inline vralloc_option option_at(size_t index) {
  auto option = sized<vralloc_option>();
  check(vralloc_option_get(index, &option));
  return option;
}

inline size_t index_of_option(std::string_view name) {
  size_t index = 0;
  while (option_at(index).name != name) ++index;
  return index;
}

// The value in force of one of vralloc's options.
inline std::string option_value(std::string_view name) { return option_at(index_of_option(name)).value; }

inline std::string settings_in_environment() {
  for (const char *variable : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    if (const char *value = std::getenv(variable); value && *value) return value;
  }
  return "";
}

inline bool is_expandable(const std::string &settings) {
  return without_spaces(settings).find("expandable_segments:True") != std::string::npos;
}

// The names in "name:value,name:[key:value,key:value]".
inline std::vector<std::string> names_in(const std::string &settings) {
  std::vector<std::string> names;
  std::string word;
  bool is_in_list = false;
  for (const char letter : without_spaces(settings)) {
    if (letter == '[' || letter == ']') is_in_list = letter == '[';
    if (letter == ':' && !is_in_list) names.push_back(word);
    word = letter == ':' || letter == ',' ? "" : word + letter;
  }
  return names;
}

// Only of those in the environment. The ones that a framework sets as it runs are not the user's to change.
inline void warn_of_ignored_settings() {
  std::string ignored;
  for (const std::string &name : names_in(settings_in_environment())) {
    // PyTorch's pinned allocator reads its settings as ever.
    if (name.starts_with("pinned_")) continue;
    if (is_one_of(name, {"backend", "expandable_segments", "per_process_memory_fraction"})) continue;
    ignored += (ignored.empty() ? "" : ", ") + name;
  }
  if (!ignored.empty()) client.warn(("ignoring these allocator settings of PyTorch: " + ignored).c_str());
}

// NCCL would keep using the pages that were under a buffer when it was registered. In a graph it can
// also hang, if one rank's buffer spans two pages and another's does not.
inline void disable_nccl_registration() {
  if (!std::getenv("NCCL_GRAPH_REGISTER")) client.set_variable("NCCL_GRAPH_REGISTER", "0");
  if (word_in("NCCL_GRAPH_REGISTER") != "0") {
    client.warn("with NCCL_GRAPH_REGISTER on, a graphed collective can hang unless its tensors were allocated "
                "in a capture or a MemPool, since all others lie on pages");
  }
  for (const char *hook :
       {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"}) {
    if (is_one_of(word_in(hook), {"", "0", "n", "no", "f", "false"})) continue;
    client.set_variable(hook, "0");
    client.warn(c10::str("ignoring ", hook, ", since pages move; register a MemPool instead").c_str());
  }
}

}  // namespace vralloc_torch
