/* Preloaded, this tells a program that the CPU lacks the cryptographic extension, as a Raspberry
 * Pi 4's does. Every CPU that qemu-user emulates has it. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/auxv.h>

unsigned long getauxval(unsigned long type) {
    unsigned long (*original)(unsigned long) = dlsym(RTLD_NEXT, "getauxval");
    unsigned long hidden = HWCAP_AES | HWCAP_PMULL | HWCAP_SHA1 | HWCAP_SHA2;
    return type == AT_HWCAP ? original(type) & ~hidden : original(type);
}
