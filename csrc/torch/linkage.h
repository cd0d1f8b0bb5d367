// What the dynamic linker has bound a loaded library to.
#pragma once

#include <string>

namespace fp8::torch {

// The file whose `function` the loaded `library` calls. Several files may define it, and which one
// the library got depends on what the process had loaded by then.
std::string provider_of(const std::string& function, const std::string& library);

}  // namespace fp8::torch
