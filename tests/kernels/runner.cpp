// Runs kernels for the Python tests where Python cannot: under an emulator.
//
// A request is 8-byte words: the kernel's name (a length, then bytes), the buffers (a count, then a
// length and bytes each), and a (buffer, value) pair per argument. Buffer -1 marks a plain value;
// otherwise the value is an offset. The answer is every buffer's bytes after the call.
#include <cstdio>
#include <string>
#include <vector>

#include "runtime/runtime.h"

namespace {

bool read(void* to, int64_t bytes) { return std::fread(to, 1, bytes, stdin) == size_t(bytes); }

int64_t word() {
  int64_t value;
  return read(&value, sizeof value) ? value : -1;
}

}  // namespace

int main(int count, char** words) {
  if (count != 2) return 2;
  for (int64_t length; (length = word()) > 0;) {
    std::string name(length, 0);
    read(name.data(), length);
    const fxlathe::Kernel& kernel = fxlathe::find_kernel(words[1], name);
    std::vector<std::vector<char>> buffers(word());
    for (auto& buffer : buffers) {
      buffer.resize(word());
      read(buffer.data(), buffer.size());
    }
    std::vector<int64_t> arguments(fxlathe::kinds_of(kernel.signature).size());
    for (auto& argument : arguments) {
      const int64_t buffer = word(), value = word();
      argument = buffer < 0 ? value : reinterpret_cast<int64_t>(buffers[buffer].data() + value);
    }
    fxlathe::run({{{&kernel, arguments.data()}}});
    for (const auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
    std::fputc('\n', stdout);
    std::fflush(stdout);
  }
}
