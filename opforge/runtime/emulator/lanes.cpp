// Runs a kernel on the host, one block at a time, with a fiber for each lane.
// A fiber runs until it meets a collective operation; the scheduler then checks that all lanes
// that must take part did, which catches divergent shuffles and barriers.

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace of_emu {

constexpr int MAX_WAVE = 64, MAX_THREADS = 1024, STACK_BYTES = OPFORGE_STACK_BYTES;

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
static void prepare(Context* context, char* stack, int bytes, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + bytes);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(entry);
  *context = top - 8;
}
#else
typedef ucontext_t Context;
static void swap(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context* context, char* stack, int bytes, void (*entry)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = bytes;
  makecontext(context, entry, 0);
}
#endif

Dim thread, block, block_size, grid_size;
unsigned char* dynamic_shared;
int lane;

static struct { Context context; State state; } fibers[MAX_THREADS];
static Context scheduler;
static void (*kernel)(const void*);
static const void* arguments;

// A sweep gives each lane of one wave a turn. What a lane offers in one it reads in the next, while
// others already offer again, so collective operations keep two buffers and use them by turns.
static int wave, direction, first_thread, lanes_in[DONE + 1], parity;

// Lanes hand over to each other directly, so that the processor predicts their returns.
static void next_turn(Context* from) {
  do lane += direction;
  while (unsigned(lane) < wave && fibers[first_thread + lane].state == DONE);
  thread.x = first_thread + lane;
  Context* to = unsigned(lane) < wave ? &fibers[thread.x].context : &scheduler;
  if (to != from) swap(from, to);
}

void wait(State state) {
  fibers[thread.x].state = state;
  ++lanes_in[state];
  next_turn(&fibers[thread.x].context);
}

const Bits* exchange(Bits value) {
  static Bits buffers[2][MAX_WAVE];
  Bits* values = buffers[parity];
  values[lane] = value;
  wait(AT_WAVE);
  return values;
}

Bits ballot(bool vote) {
  static Bits buffers[2];
  Bits& votes = buffers[parity];
  votes = (votes & ~(1ull << lane)) | Bits(vote) << lane;
  wait(AT_WAVE);
  return votes;
}

// A wave's counter holds 63 loads in flight, and one more has to wait for the oldest.
constexpr unsigned MOST_COPIES = 63;
static struct Copies {
  unsigned sent, landed;
  struct { void* to; char bytes[16]; } ring[MOST_COPIES];
} copies[MAX_THREADS];
static bool left_in_flight;  // Such a copy could land on whatever took its place.

void land(int pending) {
  Copies& own = copies[thread.x];
  for (; own.sent - own.landed > pending; ++own.landed) {
    const auto& copy = own.ring[own.landed % MOST_COPIES];
    __builtin_memcpy(copy.to, copy.bytes, 16);
  }
}

void send(void* to, const void* bytes) {
  land(MOST_COPIES - 1);
  Copies& own = copies[thread.x];
  auto& copy = own.ring[own.sent++ % MOST_COPIES];
  copy.to = __builtin_memset(to, 0xff, 16);
  __builtin_memcpy(copy.bytes, bytes, 16);
}

static void enter() {
  copies[thread.x].landed = copies[thread.x].sent;
  kernel(arguments);
  left_in_flight |= copies[thread.x].landed != copies[thread.x].sent;
  wait(DONE);
}

static bool run_block(char* stacks) {
  const int threads = block_size.x;
  for (int t = 0; t < threads; ++t) {
    fibers[t].state = READY;
    // Stacks that all began at the top of a page would fight for the same lines of the cache.
    prepare(&fibers[t].context, stacks + long(t) * STACK_BYTES, STACK_BYTES - t * 320 % 4096, enter);
  }
  // Odd blocks run their waves and lanes backwards, so that a missing barrier shows.
  direction = (block.x + block.y) & 1 ? -1 : 1;
  do {
    lanes_in[AT_BLOCK] = 0;
    for (int t = 0; t < threads; t += wave) {
      first_thread = direction > 0 ? t : threads - wave - t;
      do {
        lanes_in[AT_WAVE] = 0, parity ^= 1, lane = direction > 0 ? -1 : wave;
        next_turn(&scheduler);
        if (lanes_in[AT_WAVE] % wave) return false;
      } while (lanes_in[AT_WAVE]);
    }
  } while (lanes_in[AT_BLOCK]);
  return true;
}

int launch(void (*entry)(const void*), const void* packed, const unsigned* grid, unsigned threads,
           int lanes, unsigned char* shared, char* stacks) {
  kernel = entry, arguments = packed, dynamic_shared = shared, wave = lanes, left_in_flight = false;
  grid_size = {grid[0], grid[1], grid[2]}, block_size = {threads, 1, 1};
  for (block.z = 0; block.z < grid[2]; ++block.z)
    for (block.y = 0; block.y < grid[1]; ++block.y)
      for (block.x = 0; block.x < grid[0]; ++block.x)
        if (!run_block(stacks)) return 1;
  return left_in_flight ? 2 : 0;
}

}  // namespace of_emu
