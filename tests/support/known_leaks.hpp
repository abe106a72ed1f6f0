#pragma once

// LLVM's OpenMP runtime, which conda puts in the place of GCC's, keeps one block of its own until
// the process ends. Only one file of a program may include this.
// NOLINTNEXTLINE(bugprone-reserved-identifier): LeakSanitizer looks for this name.
extern "C" const char* __lsan_default_suppressions() { return "leak:___kmp_allocate"; }
