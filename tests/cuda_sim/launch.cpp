// Modules and launches.
//
// A module is a real cubin from NVRTC, which says what its kernel needs. What runs is the function
// of the same mangled name in the libraries that $CUDA_SIM_KERNELS lists. A generated kernel's
// cubin carries its source, which $CUDA_SIM_COMPILE builds into the folder $CUDA_SIM_BUILT.
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <map>
#include <sstream>
#include <vector>

#include "elf_file.h"
#include "races.h"
#include "state.h"
#include "streams.h"
#include "threads.h"

struct CUfunc_st {
  std::string name, source;
  int device;
  unsigned registers, most_threads, shared_bytes, argument_size;
  unsigned most_dynamic_bytes;
  const sim::Entry* entry;
  std::vector<std::pair<char*, size_t>> shared_arrays;
};

struct CUmod_st {
  std::map<std::string, CUfunc_st> functions;
};

namespace sim {
namespace {

constexpr int kCudaMachine = 190;
// Attributes in a cubin's .nv.info sections.
constexpr int kMostThreads = 0x05, kParameterBytes = 0x19, kRegisters = 0x2f;
constexpr unsigned kBlockRegisters = 64 << 10, kBlockSharedBytes = 48 << 10;
// What a kernel can ask for on sm_80.
constexpr unsigned kMostSharedBytes = 163 << 10;
// From sm_90 on, a cubin counts these for the system.
constexpr unsigned kReservedSharedBytes = 1024;

auto& launch_log = *new std::vector<std::pair<const CUfunc_st*, CUstream>>;
long modules_loaded = 0;
// The numbers are the grid, the block and the dynamic shared bytes.
void (*watcher)(const char* name, const unsigned* numbers, const void* argument, unsigned size);

// A record is a format, an attribute and 16 bits: its value, or the size of the words after it.
// Where all functions share a section, the first word is a `symbol`'s index.
unsigned attribute(std::string_view info, int wanted, int symbol, unsigned otherwise) {
  for (size_t at = 0; at + 4 <= info.size();) {
    uint16_t small;
    std::memcpy(&small, &info[at + 2], 2);
    const size_t size = info[at] == 4 ? small : 0;
    int words[2] = {small, 0};
    std::memcpy(words, info.data() + at + 4, std::min(size, sizeof words));
    if (info[at + 1] == wanted && (symbol < 0 || words[0] == symbol)) return words[symbol >= 0];
    at += 4 + size;
  }
  return otherwise;
}

// A kernel's __shared__ arrays are its static locals.
void find_shared_arrays(const std::string& path, char* base, CUfunc_st& function) {
  std::ostringstream image;
  image << std::ifstream(path).rdbuf();
  const std::string bytes = image.str(), prefix = "_ZZ" + function.name.substr(2);
  ElfFile(bytes.data()).for_each_symbol([&](std::string_view name, const Elf64_Sym& symbol) {
    if (ELF64_ST_TYPE(symbol.st_info) != STT_OBJECT || name.substr(0, prefix.size()) != prefix)
      return;
    function.shared_arrays.push_back({base + symbol.st_value, symbol.st_size});
  });
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// The source's first line is a comment that names the kernel.
std::string built_from(const std::string& source) {
  const std::string path =
      variable("CUDA_SIM_BUILT") + "/" + std::to_string(std::hash<std::string>()(source)) + ".so";
  if (access(path.c_str(), R_OK) == 0) return path;
  const std::string draft = path + std::to_string(getpid());
  FILE* compiler = popen((variable("CUDA_SIM_COMPILE") + " -o '" + draft + "'").c_str(), "w");
  const std::string kernel = source.substr(2, source.find('\n') - 2);
  std::fprintf(compiler, "%s extern \"C\" { sim::Entry sim_entries[] = {sim::entry(&%s), {}}; }\n",
               source.c_str(), kernel.c_str());
  if (pclose(compiler) == 0) std::rename(draft.c_str(), path.c_str());
  return path;
}

bool find_code(CUfunc_st& function) {
  std::istringstream paths(function.source.empty() ? variable("CUDA_SIM_KERNELS")
                                                   : built_from(function.source));
  for (std::string path; std::getline(paths, path, ':');) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) return refuse(CUDA_SUCCESS, dlerror()), false;
    void* code = dlsym(library, function.name.c_str());
    if (!code) continue;
    Dl_info info;
    dladdr(code, &info);
    find_shared_arrays(path, static_cast<char*>(info.dli_fbase), function);
    for (auto* entry = static_cast<const Entry*>(dlsym(library, "sim_entries")); entry->kernel;
         ++entry) {
      if (reinterpret_cast<void*>(entry->kernel) == code) return function.entry = entry, true;
    }
  }
  return false;
}

sigjmp_buf faulted;
thread_local bool in_kernel = false;
struct sigaction outer_handler;

void on_fault(int, siginfo_t*, void*) {
  if (in_kernel) siglongjmp(faulted, 1);
  sigaction(SIGSEGV, &outer_handler, nullptr);
}

// The grid and the block's size are in `position`.
void run_grid(const CUfunc_st& function, const void* argument, unsigned shared_bytes) {
  const bool reversed = setting("REVERSED", 0);
  // Static, since a fault jumps out of here. Exactly as large as asked for, for ASan's sake.
  static std::vector<char> dynamic;
  static std::vector<std::pair<char*, size_t>> shared;
  dynamic = std::vector<char>(shared_bytes), shared = function.shared_arrays;
  if (shared_bytes) shared.push_back({dynamic.data(), shared_bytes});
  position.dynamic_shared = dynamic.data();
  races::start_launch(shared);
  for (unsigned block = 0, blocks = position.grid.count(); block < blocks; ++block) {
    position.block_number = reversed ? blocks - 1 - block : block;
    position.block = position.grid.at(position.block_number);
    for (const auto& [array, size] : shared) std::memset(array, 0xff, size);
    const char* error = run_block(*function.entry, argument, reversed);
    if (error || (error = races::found())) {
      return poison(CUDA_ERROR_LAUNCH_FAILED, (function.name + ": " + error).c_str());
    }
  }
}

void run_guarded(const CUfunc_st& function, const void* argument, unsigned shared_bytes) {
  struct sigaction handler{};
  handler.sa_sigaction = on_fault, handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &outer_handler);
  in_kernel = true;
  if (sigsetjmp(faulted, 1) == 0) {
    run_grid(function, argument, shared_bytes);
  } else {
    poison(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel touched memory outside its arrays");
  }
  in_kernel = false;
  sigaction(SIGSEGV, &outer_handler, nullptr);
}

}  // namespace
}  // namespace sim

using namespace sim;

extern "C" long sim_module_count() { return modules_loaded; }
// The callback sees each launch before it is queued, and may call the driver.
extern "C" void sim_watch_launches(decltype(watcher) callback) { watcher = callback; }
// Launches that are captured are not logged.
extern "C" long sim_launch_count() { return launch_log.size(); }
extern "C" const char* sim_launch_name(long index) { return launch_log[index].first->name.c_str(); }
extern "C" long sim_launch_stream(long index) {
  return reinterpret_cast<long>(launch_log[index].second);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const Call call;
  if (call.status) return call.status;
  const ElfFile cubin(image);
  if (std::memcmp(image, ELFMAG, SELFMAG) != 0 || cubin.header().e_machine != kCudaMachine) {
    return refuse(CUDA_ERROR_INVALID_IMAGE, "the image is not a cubin");
  }
  // CUDA 13 moved the architecture to the second byte.
  const int shift = cubin.header().e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
  if ((cubin.header().e_flags >> shift & 0xff) != setting("ARCHITECTURE", 80)) {
    return refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "the cubin is for another architecture");
  }
  *module = new CUmod_st;
  ++modules_loaded;
  std::string source;
  cubin.for_each_symbol([&](std::string_view name, const Elf64_Sym& symbol) {
    if (name == "po_source") source = cubin.contents(".nv.global.init").data() + symbol.st_value;
  });
  int index = -1;
  cubin.for_each_symbol([&](std::string_view symbol, const Elf64_Sym&) {
    ++index;
    const std::string name(symbol);
    const std::string_view info = cubin.contents(".nv.info." + name);
    if (info.empty()) return;
    const Elf64_Shdr* shared = cubin.find(".nv.shared." + name);
    CUfunc_st& function = (*module)->functions[name];
    function.name = name, function.source = source, function.device = current_device();
    function.registers = attribute(cubin.contents(".nv.info"), kRegisters, index, 0);
    function.most_threads = attribute(info, kMostThreads, -1, 1024);
    function.shared_bytes = shared ? shared->sh_size : 0;
    function.most_dynamic_bytes =
        kBlockSharedBytes - std::min(function.shared_bytes, kBlockSharedBytes);
    function.argument_size = attribute(info, kParameterBytes, -1, 0);
  });
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

// The launch log points into a module, so it stays.
CUresult cuModuleUnload(CUmodule) { return Call().status; }

CUresult cuModuleGetFunction(CUfunction* result, CUmodule module, const char* name) {
  const Call call;
  if (call.status) return call.status;
  const auto found = module->functions.find(name);
  if (found == module->functions.end()) return CUDA_ERROR_NOT_FOUND;
  CUfunc_st& function = found->second;
  if (!function.entry && !find_code(function)) {
    return refuse(CUDA_ERROR_NOT_FOUND, "no library in CUDA_SIM_KERNELS has this kernel");
  }
  if (function.argument_size != function.entry->argument_size || function.registers == 0 ||
      (function.shared_bytes > kReservedSharedBytes && function.shared_arrays.empty())) {
    return refuse(CUDA_ERROR_INVALID_IMAGE, "the cubin and the host's build differ");
  }
  return *result = &function, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  const Call call;
  if (call.status) return call.status;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
  if (value < 0 || function->shared_bytes + value > kMostSharedBytes) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "a block cannot have that much shared memory");
  }
  return function->most_dynamic_bytes = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  const unsigned numbers[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes};
  if (watcher && !extra)
    watcher(function->name.c_str(), numbers, arguments[0], function->argument_size);
  const Call call;
  if (call.status) return call.status;
  if (function->device != current_device()) {
    return refuse(CUDA_ERROR_INVALID_CONTEXT, "the kernel was loaded on another device");
  }
  if (grid_x - 1 >= 0x7fffffff || grid_y - 1 >= 65535 || grid_z - 1 >= 65535) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "the grid is empty or too large");
  }
  const size_t threads = size_t{block_x} * block_y * block_z;
  if (threads - 1 >= function->most_threads || block_z > 64 ||
      function->shared_bytes > kBlockSharedBytes || shared_bytes > function->most_dynamic_bytes) {
    return refuse(CUDA_ERROR_INVALID_VALUE, "the block is empty or too large");
  }
  if ((function->registers + 7) / 8 * 8 * threads > setting("REGISTERS", kBlockRegisters)) {
    return refuse(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "the block needs too many registers");
  }
  if (extra) return refuse(CUDA_ERROR_NOT_SUPPORTED, "arguments in `extra` are not simulated");
  if (!is_capturing(stream)) launch_log.push_back({function, stream});
  const char* bytes = static_cast<const char*>(arguments[0]);
  return enqueue(stream, [=, argument = std::vector(bytes, bytes + function->argument_size)] {
    position.grid = {grid_x, grid_y, grid_z}, position.block_size = {block_x, block_y, block_z};
    run_guarded(*function, argument.data(), shared_bytes);
  });
}
