// What a kernel sees of the scheduler in lanes.cpp.

namespace of_emu {

typedef unsigned long long Bits;
enum State { READY, AT_WAVE, AT_BLOCK, DONE };
struct Dim { unsigned x, y, z; };

extern Dim thread, block, block_size, grid_size;
extern unsigned char* dynamic_shared;
extern int lane;  // Within its wave.

void wait(State state);
// What each lane of this wave gave. It is valid until the lane's next collective operation.
const Bits* exchange(Bits value);
Bits ballot(bool vote);
// Starts a lane's copy of 16 bytes to shared memory. Until it lands, they read as NaN there.
void send(void* to, const void* bytes);
// Lands all but the lane's last `pending` copies. Nothing else does, so a missing wait shows.
void land(int pending);
// Gives 1 if only some lanes of a wave met a collective operation, and 2 if a copy never landed.
int launch(void (*kernel)(const void*), const void* arguments, const unsigned* grid,
           unsigned threads, int wave, unsigned char* shared, char* stacks);

template <class T> T shuffle(T value, int from) {
  static_assert(sizeof(T) <= sizeof(Bits), "too large to exchange");
  Bits bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  __builtin_memcpy(&value, exchange(bits) + from, sizeof(T));
  return value;
}

}  // namespace of_emu

#define OF_EMU_ENTRY(name, Arguments)                                                         \
  static void of_emu_run_##name(const void* a) { name(*static_cast<const Arguments*>(a)); }   \
  extern "C" __attribute__((visibility("default"))) int of_emu_##name(                        \
      const void* packed, const unsigned* grid, unsigned threads, unsigned char* shared,      \
      char* stacks) {                                                                         \
    Arguments a;                                                                              \
    __builtin_memcpy(&a, packed, sizeof a);                                                   \
    return of_emu::launch(of_emu_run_##name, &a, grid, threads, OPFORGE_WAVE, shared, stacks); \
  }
