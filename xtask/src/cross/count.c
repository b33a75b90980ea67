/* A plugin for qemu-user that counts the instructions of an AArch64 program with one thread, and
 * prints the count so far whenever the program calls sched_yield
 * (https://www.qemu.org/docs/master/devel/tcg-plugins.html).
 *
 * Debian ships no header for plugins, so this declares the few functions that it uses. */

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define SCHED_YIELD 124
#define READS_NO_REGISTERS 0

struct block;
size_t qemu_plugin_tb_n_insns(const struct block *);
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, struct block *));
void qemu_plugin_register_vcpu_syscall_ret_cb(uint64_t, void (*)(uint64_t, unsigned, int64_t, int64_t));

int qemu_plugin_version = 1;

static unsigned long long count;

static void on_entering_block(unsigned cpu, void *length) {
    count += (uintptr_t)length;
}

static void on_translating_block(uint64_t plugin, struct block *block) {
    void *length = (void *)qemu_plugin_tb_n_insns(block);
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_entering_block, READS_NO_REGISTERS, length);
}

static void on_system_call(uint64_t plugin, unsigned cpu, int64_t number, int64_t result) {
    if (number == SCHED_YIELD) {
        dprintf(1, "%llu\n", count);
    }
}

int qemu_plugin_install(uint64_t plugin, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translating_block);
    qemu_plugin_register_vcpu_syscall_ret_cb(plugin, on_system_call);
    return 0;
}
