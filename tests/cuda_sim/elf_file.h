// Reads sections and symbols from a 64-bit ELF image: a cubin, or a shared library.
#pragma once

#include <elf.h>

#include <string>
#include <string_view>

namespace sim {

class ElfFile {
 public:
  explicit ElfFile(const void* image) : bytes_(static_cast<const char*>(image)) {}

  const Elf64_Ehdr& header() const { return *reinterpret_cast<const Elf64_Ehdr*>(bytes_); }

  const Elf64_Shdr* find(const std::string& name) const {
    for (int i = 0; i < header().e_shnum; ++i) {
      if (name == text(header().e_shstrndx, sections()[i].sh_name)) return sections() + i;
    }
    return nullptr;
  }

  std::string_view contents(const std::string& name) const {
    const Elf64_Shdr* section = find(name);
    return section ? std::string_view(bytes_ + section->sh_offset, section->sh_size) : "";
  }

  // Calls body(name, symbol).
  template <class Body>
  void for_each_symbol(const Body& body) const {
    const Elf64_Shdr& table = *find(".symtab");
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(bytes_ + table.sh_offset);
    for (size_t i = 0; i < table.sh_size / sizeof *symbols; ++i) {
      body(text(table.sh_link, symbols[i].st_name), symbols[i]);
    }
  }

 private:
  const Elf64_Shdr* sections() const {
    return reinterpret_cast<const Elf64_Shdr*>(bytes_ + header().e_shoff);
  }
  std::string_view text(int section, size_t offset) const {
    return bytes_ + sections()[section].sh_offset + offset;
  }

  const char* bytes_;
};

}  // namespace sim
