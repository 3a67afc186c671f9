// Runs a grid one block at a time. Each thread is a fibre that yields at a barrier.
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

// As in shim.h.
struct State { unsigned thread, block, threads, blocks; int fault; void (*barrier)(); };

enum { MAX_THREADS = 1024, STACK_BYTES = 1 << 17, DIVERGENT_BARRIER = 2 };

struct Fibre { jmp_buf resume; bool made, finished; };

static Fibre fibres[MAX_THREADS], *current;
static jmp_buf scheduler;
static void (*body)(char **);
static char **parameters;

// swapcontext makes a system call at each switch, so ucontext only sets up the stacks.
static void yield() {
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

static void serve() {
    for (;;) {
        body(parameters);
        current->finished = true;
        yield();
    }
}

static void enter(Fibre *fibre) {
    current = fibre;
    if (_setjmp(scheduler)) return;
    if (current->made) _longjmp(current->resume, 1);
    current->made = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK_BYTES);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    setcontext(&context);
}

extern "C" int run_grid(void (*kernel)(char **), State *state, char **values, unsigned blocks,
                        unsigned threads) {
    body = kernel;
    parameters = values;
    *state = {0, 0, threads, blocks, 0, yield};
    // Code that lacks a barrier can be right in one order of threads, so blocks take both in turn.
    for (unsigned block = blocks; block--;) {
        state->block = block;
        for (unsigned t = 0; t < threads; t++) fibres[t].finished = false;
        for (unsigned left = threads; left;) {
            unsigned before = left;
            for (unsigned turn = 0; turn < threads; turn++) {
                const unsigned t = block % 2 ? threads - 1 - turn : turn;
                if (fibres[t].finished) continue;
                state->thread = t;
                enter(&fibres[t]);
                left -= fibres[t].finished;
            }
            if (left && left != before) state->fault = DIVERGENT_BARRIER;
        }
    }
    return state->fault;
}
