// Runs a kernel on the host. Each CUDA thread is a fiber, which gives way only at a barrier or a shuffle.
//
// Blocks, warps and lanes run in shuffled orders, and a warp runs as far ahead as barriers let it, so code
// that lacks one reads stale values. Shared memory starts as NaN.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

constexpr int WARP = 32, MAX_THREADS = 1024, MAX_SHARED = 256 << 10, GUARD = 4096;
constexpr long STACK = (64 << 10) + 192;  // the odd size keeps the stacks' tops out of one cache set

#ifdef __x86_64__
// swapcontext makes a system call, and is fifty times slower than this.
using Context = void*;
extern "C" void switch_context(Context* from, Context* to);
asm(".text\n.hidden switch_context\n.globl switch_context\nswitch_context:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n");

static void make_context(Context* context, char* stack, void (*start)()) {
    void** top = reinterpret_cast<void**>(stack + STACK);
    top[-2] = reinterpret_cast<void*>(start);
    *context = top - 8;
}
#else
#include <ucontext.h>
using Context = ucontext_t;
static void switch_context(Context* from, Context* to) { swapcontext(from, to); }

static void make_context(Context* context, char* stack, void (*start)()) {
    getcontext(context);
    context->uc_stack = {stack, 0, STACK};
    makecontext(context, start, 0);
}
#endif

struct Index {
    unsigned x;
};
enum State { AT_SHUFFLE, AT_BARRIER, DONE, BAD_MASK };
struct Fiber {
    Context context;
    State state;
    void* barrier;  // which __syncthreads it waits at
    unsigned long long offered, received;
    int distance;
};

extern "C" {
Index threadIdx, blockIdx;
alignas(16) unsigned char shared_memory[MAX_SHARED + GUARD];
}
static Fiber fibers[MAX_THREADS];
static Context scheduler;
static char* stacks;
static void (*entry)(void**);
static void** arguments;
static unsigned long long random_state;

static void give_way(State state) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.state = state;
    switch_context(&fiber.context, &scheduler);
}

extern "C" void __syncthreads() {
    fibers[threadIdx.x].barrier = __builtin_return_address(0);
    give_way(AT_BARRIER);
}

extern "C" unsigned long long exchange_with_lane(unsigned mask, unsigned long long bits, int distance) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.offered = bits, fiber.distance = distance;
    give_way(mask == ~0u && distance > 0 && distance < WARP ? AT_SHUFFLE : BAD_MASK);
    return fiber.received;
}

static void run_thread() {
    entry(arguments);
    give_way(DONE);
}

static unsigned draw(unsigned bound) {
    random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
    return (random_state >> 33) % bound;
}

static void shuffle(int* order, int count) {
    for (int i = 0; i < count; ++i) {
        const int j = draw(i + 1);
        order[i] = j == i ? i : order[j];
        order[j] = i;
    }
}

// To the next barrier, or to the end.
static const char* run_warp(int warp) {
    Fiber* lanes = fibers + warp * WARP;
    for (;;) {
        const int scramble = draw(WARP);
        for (int turn = 0; turn < WARP; ++turn) {
            threadIdx.x = warp * WARP + (turn ^ scramble);
            switch_context(&scheduler, &fibers[threadIdx.x].context);
        }
        for (int lane = 0; lane < WARP; ++lane) {
            if (lanes[lane].state == BAD_MASK) return "a shuffle names lanes other than its whole warp";
            if (lanes[lane].state != lanes[0].state) return "only part of a warp reached a shuffle or barrier";
        }
        if (lanes[0].state != AT_SHUFFLE) return nullptr;
        for (int lane = 0; lane < WARP; ++lane) lanes[lane].received = lanes[lane ^ lanes[lane].distance].offered;
    }
}

static const char* run_block(int threads) {
    for (int thread = 0; thread < threads; ++thread)
        make_context(&fibers[thread].context, stacks + thread * STACK, run_thread);
    for (;;) {
        int order[MAX_THREADS / WARP];
        shuffle(order, threads / WARP);
        for (int turn = 0; turn < threads / WARP; ++turn)
            if (const char* error = run_warp(order[turn])) return error;
        for (int thread = 0; thread < threads; ++thread)
            if (fibers[thread].state != fibers[0].state ||
                (fibers[0].state == AT_BARRIER && fibers[thread].barrier != fibers[0].barrier))
                return "only part of a block reached a barrier";
        if (fibers[0].state == DONE) return nullptr;
    }
}

// Returns what went wrong, or null.
extern "C" const char* launch(void (*kernel)(void**), void** values, int blocks, int threads, int shared_bytes,
                              unsigned long long seed) {
    if (threads % WARP || threads > MAX_THREADS || shared_bytes > MAX_SHARED) return "invalid configuration";
    if (!stacks)
        stacks = static_cast<char*>(
            mmap(nullptr, MAX_THREADS * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    entry = kernel, arguments = values, random_state = seed;
    int* order = static_cast<int*>(malloc(blocks * sizeof(int)));
    shuffle(order, blocks);
    const char* error = nullptr;
    for (int turn = 0; turn < blocks && !error; ++turn) {
        blockIdx.x = order[turn];
        memset(shared_memory, 0xff, shared_bytes + GUARD);
        ASAN_POISON_MEMORY_REGION(shared_memory + shared_bytes, GUARD);
        error = run_block(threads);
        ASAN_UNPOISON_MEMORY_REGION(shared_memory + shared_bytes, GUARD);
        for (int i = 0; i < GUARD; ++i)
            if (shared_memory[shared_bytes + i] != 0xff) error = "a write went past the end of shared memory";
    }
    free(order);
    return error;
}
