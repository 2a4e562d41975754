// For building llama.cpp on an Intel CPU with AMX, its matrix instructions. It is not part of cflow.
//
// Some versions of GCC, such as Debian 12's, declare that _tile_loadconfig reads 8 bytes, though it
// reads 64. The optimiser then drops what llama.cpp writes to the other 56, and llama.cpp crashes on
// its first quantised prompt. Giving the compiler `-include` and this file corrects the declaration.
// AMX and every optimisation stay on, so the race against llama.cpp stays fair.
#ifdef __AMX_TILE__
#include <immintrin.h>
#undef _tile_loadconfig
#define _tile_loadconfig(config) \
    __asm__ volatile("ldtilecfg %0" : : "m"(*(const char (*)[64])(config)))
#endif
