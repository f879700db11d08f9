// Redirects one loaded library's calls of an exported function.
#pragma once

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace vralloc_torch {

class LoadedLibrary {
 public:
  static std::optional<LoadedLibrary> named(std::string_view file) {
    struct Search {
      std::string_view file;
      std::optional<LoadedLibrary> found;
    } search{file, {}};
    const auto visit = [](dl_phdr_info *info, size_t, void *user) {
      auto &[wanted, found] = *static_cast<Search *>(user);
      const std::string_view path = info->dlpi_name;
      if (path.substr(path.rfind('/') + 1) == wanted) found = LoadedLibrary(*info);
      return int{found.has_value()};
    };
    dl_iterate_phdr(visit, &search);
    return search.found;
  }

  const char *path() const { return path_; }

  // Calls that the library makes directly, not through its table of imports, stay as they are.
  void redirect(const char *symbol, auto *replacement) const {
    const auto *const symbols = reinterpret_cast<const ElfW(Sym) *>(dynamic(DT_SYMTAB));
    const auto *const names = reinterpret_cast<const char *>(dynamic(DT_STRTAB));
    const std::span imports(reinterpret_cast<const ElfW(Rela) *>(dynamic(DT_JMPREL)),
                            dynamic(DT_PLTRELSZ) / sizeof(ElfW(Rela)));
    for (const ElfW(Rela) &import : imports) {
      if (std::string_view(symbol) != names + symbols[ELF64_R_SYM(import.r_info)].st_name) continue;
      return write(base_ + import.r_offset, reinterpret_cast<void *>(replacement));
    }
  }

 private:
  explicit LoadedLibrary(const dl_phdr_info &info)
      : path_(info.dlpi_name), base_(info.dlpi_addr), headers_(info.dlpi_phdr, info.dlpi_phnum) {}

  // The loader has made the addresses among these absolute.
  uintptr_t dynamic(ElfW(Sxword) tag) const {
    for (const ElfW(Phdr) &header : headers_) {
      if (header.p_type != PT_DYNAMIC) continue;
      for (auto *entry = reinterpret_cast<const ElfW(Dyn) *>(base_ + header.p_vaddr); entry->d_tag; ++entry) {
        if (entry->d_tag == tag) return entry->d_un.d_val;
      }
    }
    return 0;
  }

  void write(uintptr_t slot, void *value) const {
    const uintptr_t size = sysconf(_SC_PAGESIZE);
    void *const page = reinterpret_cast<void *>(slot / size * size);
    bool is_protected = false;
    for (const ElfW(Phdr) &header : headers_) {
      const uintptr_t start = base_ + header.p_vaddr, end = (start + header.p_memsz) / size * size;
      is_protected |= header.p_type == PT_GNU_RELRO && start <= slot && slot < end;
    }
    if (is_protected && mprotect(page, size, PROT_READ | PROT_WRITE) != 0) return;
    __atomic_store_n(reinterpret_cast<void **>(slot), value, __ATOMIC_RELEASE);
    if (is_protected) mprotect(page, size, PROT_READ);
  }

  const char *path_;
  uintptr_t base_;
  std::span<const ElfW(Phdr)> headers_;
};

}  // namespace vralloc_torch
