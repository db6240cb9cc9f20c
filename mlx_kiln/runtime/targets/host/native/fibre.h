// Switches stacks without a system call, which ucontext would make every time.
#pragma once

namespace kiln_host {

// A suspended fibre's stack pointer. Its callee-saved registers and resume address lie above it.
using Context = void**;

extern "C" [[gnu::visibility("hidden")]] void kiln_switch(Context* from, Context to);

#if defined(__x86_64__)

constexpr int FRAME_WORDS = 8, RESUME_WORD = 6;

// It ends in a jump, as a return would be mispredicted: the next fibre waits at another barrier.
asm(R"(
  .text
kiln_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rcx
  jmp *%rcx
)");

#elif defined(__aarch64__)

constexpr int FRAME_WORDS = 20, RESUME_WORD = 1;

asm(R"(
  .text
kiln_switch:
  stp x29, x30, [sp, -160]!
  stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]
  stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]
  ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  ldp x29, x30, [sp], 160
  ret
)");

#endif

// A fibre that will begin in `function`, which must never return. `top` is aligned to 16 bytes.
inline Context start(char* top, void (*function)()) {
  Context frame = reinterpret_cast<Context>(top) - FRAME_WORDS;
  frame[RESUME_WORD] = reinterpret_cast<void*>(function);
  return frame;
}

}  // namespace kiln_host
