// Takes the place of the driver's functions, however a program finds them: by linking the driver,
// through `dlsym`, or through `cuGetProcAddress`, as every CUDA runtime does. Every process under
// `quarry run` has this code, so it needs only the C library and does nothing until CUDA is used.

#include <dlfcn.h>
#include <link.h>

#include <cstdint>
#include <cstdio>
#include <cstring>

#include <quarry/detail/export.hpp>

#include "platform/preload_link.hpp"
#include "preload/variables.hpp"

namespace {

using quarry::detail::hook_of;
using quarry::detail::hooked_names;
using quarry::detail::ServedCalls;

// The driver's numbers, without its header, which would declare the hooks with other parameters.
constexpr int out_of_memory = 2;
constexpr int not_found = 500;

// A hook forwards as many words as the longest parameter list takes, and so fits every signature:
// none has a floating-point parameter, and a function ignores the words that it does not take.
using Word = std::uintptr_t;
#define QUARRY_PARAMETERS                                                                         \
  Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k, Word l, \
      Word m, Word n
#define QUARRY_ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n
using AnyFunction = int (*)(QUARRY_PARAMETERS);

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#define QUARRY_DECLARE(name) extern "C" QUARRY_API int name(QUARRY_PARAMETERS);
QUARRY_HOOKED_FUNCTIONS(QUARRY_DECLARE)
// NOLINTEND(readability-identifier-naming)

namespace {

template <std::size_t Hook>
int hooked(QUARRY_PARAMETERS);

/// What lookups give in place of the driver's functions.
#define QUARRY_HOOK(name) &hooked<hook_of(#name)>,
constexpr std::array hooks{QUARRY_HOOKED_FUNCTIONS(QUARRY_HOOK)};

/// What the loader binds their names to.
#define QUARRY_ADDRESS(name) &(name),
constexpr std::array exported{QUARRY_HOOKED_FUNCTIONS(QUARRY_ADDRESS)};

/// By hook: null, or the function of that name which a program's own library puts in front of the
/// driver's, as MPICH does. Calls by name still go there first, and reach the hook by a lookup.
constinit std::array<std::atomic<void*>, hooks.size()> interposers{};

using Dlsym = void* (*)(void*, const char*) noexcept;
using Dlopen = void* (*)(const char*, int) noexcept;

/// The `dlsym` that the program would have without this library. It may be another tool's.
Dlsym next_dlsym() {
  static constinit std::atomic<Dlsym> next{nullptr};
  if (next == nullptr) {
#ifdef __aarch64__
    constexpr const char* first_version = "GLIBC_2.17";
#else
    constexpr const char* first_version = "GLIBC_2.2.5";
#endif
    const auto of_glibc = reinterpret_cast<Dlsym>(dlvsym(RTLD_NEXT, "dlsym", first_version));
    next = reinterpret_cast<Dlsym>(of_glibc(RTLD_NEXT, "dlsym"));
  }
  return next;
}

Dlopen next_dlopen() {
  static constinit std::atomic<Dlopen> next{nullptr};
  if (next == nullptr) next = reinterpret_cast<Dlopen>(next_dlsym()(RTLD_NEXT, "dlopen"));
  return next;
}

// Nothing here takes a lock. A thread in a library's constructor holds the loader's, and would
// deadlock with one that waits for the loader under ours. Two threads may just do the same work.

/// The start of the library that has the function or the code at `address`. Null for a variable.
void* library_of(const void* address) {
  Dl_info info{};
  ElfW(Sym)* symbol = nullptr;
  const bool is_known =
      dladdr1(address, &info, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT) != 0;
  return is_known && (symbol == nullptr || ELF64_ST_TYPE(symbol->st_info) != STT_OBJECT)
             ? info.dli_fbase
             : nullptr;
}

/// Finds the driver's own functions, if the program has loaded the driver.
bool find_originals() {
  if (quarry_preload_link.get_current_context != nullptr) return true;
  void* driver = next_dlopen()("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver != nullptr) {
    for (std::size_t hook = 0; hook < hooks.size(); ++hook) {
      void* original = next_dlsym()(driver, hooked_names[hook].data());
      void* next = next_dlsym()(RTLD_NEXT, hooked_names[hook].data());
      quarry_preload_link.originals[hook] = original;
      if (next != nullptr && next != original && library_of(next) != nullptr)
        interposers[hook] = next;
    }
    // The program may have linked the driver ahead of this library.
    if (next_dlsym()(RTLD_DEFAULT, hooked_names[0].data()) == quarry_preload_link.originals[0]) {
      quarry_preload_link.may_miss_calls = true;
    }
    quarry_preload_link.get_current_context = next_dlsym()(driver, "cuCtxGetCurrent");
  }
  dlerror();  // The program must not find these lookups' errors.
  return driver != nullptr;
}

void load_quarry() {
  static constinit std::atomic<bool> has_tried{false};
  if (has_tried) return;
  const char* error = next_dlopen()(QUARRY_LIBRARY, RTLD_NOW) == nullptr ? dlerror() : nullptr;
  if (has_tried.exchange(true) || quarry_preload_link.served != nullptr) return;
  std::fprintf(stderr, "quarry: this process is not on Quarry: %s\n",
               error != nullptr ? error : "it has loaded another release of " QUARRY_LIBRARY);
}

void* original_of(void* function) {
  for (std::size_t hook = 0; hook < hooks.size(); ++hook) {
    if (function == reinterpret_cast<void*>(hooks[hook]) ||
        function == reinterpret_cast<void*>(exported[hook])) {
      return quarry_preload_link.originals[hook];
    }
  }
  return function;
}

/// The hook for what a lookup of `name` has found, or else that itself. It goes by the address,
/// since one name has several signatures, and a later driver may add more.
void* hook_for(void* found, std::string_view name) {
  if (found == nullptr || original_of(found) != found) return found;
  for (std::size_t hook = 0; hook < hooks.size(); ++hook) {
    if (found == quarry_preload_link.originals[hook]) return reinterpret_cast<void*>(hooks[hook]);
  }
  if (name.starts_with("cuStreamBeginCapture")) quarry_preload_link.may_miss_calls = true;
  return found;
}

/// Keeps a call from being a tail call, which could write the words that the caller never passed
/// over that caller's variables.
int after_returning(int status) {
  asm volatile("" : "+r"(status));
  return status;
}

template <std::size_t Hook>
int hooked(QUARRY_PARAMETERS) {
  auto& link = quarry_preload_link;
  const auto original = reinterpret_cast<AnyFunction>(link.originals[Hook].load());
  if (original == nullptr) return not_found;
  if (Hook < quarry::detail::loading_count && link.served == nullptr) load_quarry();

  const ServedCalls* served = link.served;
  if (served != nullptr && served->handlers[Hook] != nullptr) {
    const int status = reinterpret_cast<AnyFunction>(served->handlers[Hook])(QUARRY_ARGUMENTS);
    if (status != ServedCalls::passed_on) return status;
  }
  int status = original(QUARRY_ARGUMENTS);
  for (int retries = 0; status == out_of_memory && served != nullptr && served->make_room(retries);
       ++retries) {
    status = original(QUARRY_ARGUMENTS);
  }
  constexpr bool is_a_lookup = Hook >= hook_of("cuGetProcAddress");
  if (is_a_lookup && status == 0) {
    void** found = reinterpret_cast<void**>(b);
    *found = hook_for(*found, reinterpret_cast<const char*>(a));
  }
  return after_returning(status);
}

int call_by_name(std::size_t hook, QUARRY_PARAMETERS) {
  find_originals();
  const auto interposer = reinterpret_cast<AnyFunction>(interposers[hook].load());
  return (interposer != nullptr ? interposer : hooks[hook])(QUARRY_ARGUMENTS);
}

/// Whether `caller` is asking for the function that its own one of that name stands in front of.
bool is_interposer(const void* caller, const char* name) {
  const std::size_t hook = hook_of(name);
  return hook != hooks.size() && find_originals() && interposers[hook] != nullptr &&
         library_of(caller) == library_of(interposers[hook]);
}

bool concerns_a_hook(const char* name) {
  // Sanitizers call `dlsym` before they are ready for a call of `strlen`.
  if (name[0] != 'c' || name[1] != 'u' || name[2] < 'A' || name[2] > 'Z') return false;
  return hook_of(name) != hooks.size() ||
         std::string_view(name).starts_with("cuStreamBeginCapture");
}

/// UCX rewrites the code of the functions that it finds, to learn which addresses are a GPU's.
/// Quarry's own calls pass no hook, so UCX would miss them there, and read a block as host memory.
bool rewrites_what_it_finds(const void* caller) {
  Dl_info info{};
  return dladdr(caller, &info) != 0 && std::strstr(info.dli_fname, "/libucm") != nullptr;
}

[[gnu::noinline]] void* look_up_hooked(void* library, const char* name, const void* caller) {
  find_originals();
  void* found = next_dlsym()(library, name);
  // A hook must not make the program believe in a function that no driver has.
  if (found != nullptr && original_of(found) == nullptr) found = next_dlsym()(RTLD_NEXT, name);
  return rewrites_what_it_finds(caller) ? original_of(found) : hook_for(found, name);
}

}  // namespace

constinit quarry::detail::PreloadLink quarry_preload_link{.original_of = original_of};

#define QUARRY_DEFINE(name)                                       \
  int name(QUARRY_PARAMETERS) {                                   \
    constexpr std::size_t hook = hook_of(#name);                  \
    return after_returning(call_by_name(hook, QUARRY_ARGUMENTS)); \
  }
QUARRY_HOOKED_FUNCTIONS(QUARRY_DEFINE)

// The loader answers both of these for the library that their return address lies in. So each ends
// in a tail call, which is why this file is always optimised.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

extern "C" QUARRY_API void* dlsym(void* library, const char* name) noexcept {
  if (concerns_a_hook(name)) {
    const void* caller = __builtin_return_address(0);
    if (library != RTLD_NEXT) return look_up_hooked(library, name, caller);
    if (is_interposer(caller, name)) return reinterpret_cast<void*>(hooks[hook_of(name)]);
  }
  return next_dlsym()(library, name);
}

extern "C" QUARRY_API void* dlopen(const char* file, int flags) noexcept {
  // Such a library binds to the C library's `dlsym`, and to the driver itself.
  if ((flags & RTLD_DEEPBIND) != 0) quarry_preload_link.may_miss_calls = true;
  if (file != nullptr && std::strstr(file, "libcuda.so") != nullptr) {
    quarry::detail::restore_variables_of(__builtin_return_address(0));
  }
  return next_dlopen()(file, flags);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
