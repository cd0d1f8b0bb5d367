#include "torch/linkage.h"

#include <dlfcn.h>
#include <link.h>

#include <map>
#include <span>

#include "dispatch/error.h"

namespace fp8::torch {
namespace {

// What the linker wrote into the library's slot for `function`, or null if it has no such slot.
void* bound_address(const link_map& library, const std::string& function) {
  std::map<Elf64_Sxword, Elf64_Addr> dynamic;
  for (const Elf64_Dyn* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry)
    dynamic[entry->d_tag] = entry->d_un.d_ptr;
  // The linker makes these addresses absolute, unless the section is read-only.
  const auto table = [&](Elf64_Sxword tag) {
    return dynamic[tag] + (dynamic[tag] < library.l_addr ? library.l_addr : 0);
  };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(table(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(table(DT_STRTAB));
  for (const auto& [start, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const auto* first = reinterpret_cast<const Elf64_Rela*>(table(start));
    for (const Elf64_Rela& slot : std::span(first, dynamic[bytes] / sizeof(Elf64_Rela))) {
      if (function == names + symbols[ELF64_R_SYM(slot.r_info)].st_name)
        return *reinterpret_cast<void**>(library.l_addr + slot.r_offset);
    }
  }
  return nullptr;
}

const char* file_of(void* address) {
  Dl_info info;
  return address && dladdr(address, &info) ? info.dli_fname : nullptr;
}

}  // namespace

std::string provider_of(const std::string& function, const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  link_map* loaded = nullptr;
  if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &loaded)) fail("torch has not loaded ", library);
  // Until a lazily bound function is first called, its slot points into the library itself.
  const char* file = file_of(bound_address(*loaded, function));
  if (!file || std::string_view(file) == loaded->l_name)
    file = file_of(dlsym(handle, function.c_str()));
  if (!file) fail(library, " is linked to nothing that has ", function);
  return file;
}

}  // namespace fp8::torch
