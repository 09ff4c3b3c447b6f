// Runs a kernel on the host, one block at a time, with a fiber for each lane.
// A fiber runs until it meets a collective operation; the scheduler then checks that all lanes
// that must take part did, which catches divergent shuffles and barriers.

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace of_emu {

constexpr int WAVE = OPFORGE_WAVE, MAX_THREADS = 1024, STACK_BYTES = OPFORGE_STACK_BYTES;
enum State { READY, AT_WAVE, AT_BLOCK, DONE };
enum Outcome { OK, DIVERGENT_WAVE };

struct Dim { unsigned x, y, z; };

#if defined(__x86_64__)
// swapcontext makes a system call, and is 60 times slower than this.
typedef void* Context;
extern "C" void of_emu_swap(Context* from, Context* to);
#if defined(__APPLE__)
asm(".text\n_of_emu_swap:");
#else
asm(".text\n.hidden of_emu_swap\n.globl of_emu_swap\nof_emu_swap:");
#endif
asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
static void swap(Context* from, Context* to) { of_emu_swap(from, to); }
static void prepare(Context* context, char* stack, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + STACK_BYTES);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(entry);
  *context = top - 8;
}
#else
typedef ucontext_t Context;
static void swap(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context* context, char* stack, void (*entry)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = STACK_BYTES;
  makecontext(context, entry, 0);
}
#endif

struct Lane { Context context; State state; unsigned exchanges; };
struct alignas(16) Slot { char bytes[64]; };

static Lane lanes[MAX_THREADS];
static Context scheduler;
static Slot slots[2][MAX_THREADS];
static Dim thread, block, block_size, grid_size;
static unsigned char* dynamic_shared;
static void (*kernel)(const void*);
static const void* arguments;

static void wait(State state) {
  Lane& lane = lanes[thread.x];
  lane.state = state;
  swap(&lane.context, &scheduler);
}

static void enter() {
  kernel(arguments);
  wait(DONE);
}

// What each lane of this wave gave. It is valid until the lane's next collective operation.
template <class T> struct Gathered {
  const Slot* first;
  T operator[](int lane) const {
    T value;
    __builtin_memcpy(&value, first + lane, sizeof(T));
    return value;
  }
};

template <class T> static Gathered<T> exchange(const T& value) {
  static_assert(sizeof(T) <= sizeof(Slot), "too large to exchange");
  Slot* buffer = slots[lanes[thread.x].exchanges++ & 1];
  __builtin_memcpy(buffer + thread.x, &value, sizeof(T));
  wait(AT_WAVE);
  return {buffer + thread.x / WAVE * WAVE};
}

// Odd blocks run their waves and lanes backwards, so that a missing barrier shows.
static Outcome run_block(char* stacks, bool backwards) {
  const int threads = block_size.x;
  for (int t = 0; t < threads; ++t) {
    lanes[t].state = READY;
    lanes[t].exchanges = 0;
    prepare(&lanes[t].context, stacks + long(t) * STACK_BYTES, enter);
  }
  for (bool running = true; running;) {
    running = false;
    for (int first = 0; first < threads; first += WAVE) {
      for (int waiting = WAVE; waiting;) {
        waiting = 0;
        for (int t = first; t < first + WAVE; ++t) {
          thread.x = backwards ? threads - 1 - t : t;
          Lane& lane = lanes[thread.x];
          if (lane.state != DONE) swap(&scheduler, &lane.context);
          waiting += lane.state == AT_WAVE;
          running |= lane.state == AT_BLOCK;
        }
        if (waiting % WAVE) return DIVERGENT_WAVE;
      }
    }
  }
  return OK;
}

static Outcome launch(void (*entry)(const void*), const void* packed, const unsigned* grid,
                      unsigned threads, unsigned char* shared, char* stacks) {
  kernel = entry, arguments = packed, dynamic_shared = shared;
  grid_size = {grid[0], grid[1], grid[2]}, block_size = {threads, 1, 1};
  for (block.z = 0; block.z < grid[2]; ++block.z)
    for (block.y = 0; block.y < grid[1]; ++block.y)
      for (block.x = 0; block.x < grid[0]; ++block.x)
        if (Outcome outcome = run_block(stacks, (block.x + block.y) & 1)) return outcome;
  return OK;
}

}  // namespace of_emu

#define OF_EMU_ENTRY(name, Arguments)                                                         \
  extern "C" __attribute__((visibility("default"))) int of_emu_##name(                        \
      const void* packed, const unsigned* grid, unsigned threads, unsigned char* shared,      \
      char* stacks) {                                                                         \
    Arguments a;                                                                              \
    __builtin_memcpy(&a, packed, sizeof a);                                                   \
    return of_emu::launch([](const void* p) { name(*static_cast<const Arguments*>(p)); }, &a, \
                          grid, threads, shared, stacks);                                     \
  }
