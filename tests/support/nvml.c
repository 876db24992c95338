/* A stand-in for libnvidia-ml.so.1. Its cards live in the file that FAKE_NVML_STATE names; nvml.py has the same struct. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, DENIED = 4, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, LOST = 15 };
enum { CARDS = 16, SLICES = 7 };

typedef struct {
    char uuid[48], name[48];
    uint64_t energy_mj, throttle_reasons;
    uint32_t power_mw, util_pct, limit_mw, min_limit_mw, max_limit_mw, minor, slices, pid;
    uint32_t lost, no_counter, refuses_limits, ignores_limits, context;
} card;
typedef struct { uint32_t pid; uint64_t memory; uint32_t gpu_instance, compute_instance; } process;

static card *cards;
static char state_path[4096];
static char slice_uuids[CARDS][SLICES][48]; /* a slice's handle points at its UUID, as a card's does */

int nvmlInitWithFlags(unsigned flags) {
    const char *path = getenv("FAKE_NVML_STATE");
    if (path && !strcmp(path, state_path)) return OK;
    int file = path ? open(path, O_RDWR) : -1;
    if (file < 0) return NO_DRIVER;
    cards = mmap(NULL, CARDS * sizeof(card), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    snprintf(state_path, sizeof state_path, "%s", path);
    return OK;
}

int nvmlShutdown(void) { return OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; *count < CARDS && cards[*count].uuid[0];) ++*count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, card **out) { *out = &cards[index]; return (*out)->lost ? LOST : OK; }

int nvmlDeviceGetHandleByUUID(const char *uuid, card **out) {
    for (unsigned index = 0; index < CARDS; index++)
        if (!strcmp(cards[index].uuid, uuid)) return nvmlDeviceGetHandleByIndex_v2(index, out);
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(const char *handle, char *out, unsigned size) { snprintf(out, size, "%s", handle); return OK; }
int nvmlDeviceGetName(card *c, char *out, unsigned size) { snprintf(out, size, "%s", c->name); return OK; }

#define GETTER(function, type, value, supported) \
    int function(card *c, type *out) { *out = value; return c->lost ? LOST : (supported) ? OK : UNSUPPORTED; }

GETTER(nvmlDeviceGetMinorNumber, unsigned, c->minor, 1)
GETTER(nvmlDeviceGetPowerUsage, unsigned, c->power_mw, c->power_mw)
GETTER(nvmlDeviceGetTotalEnergyConsumption, uint64_t, c->energy_mj, !c->no_counter)
GETTER(nvmlDeviceGetUtilizationRates, unsigned, c->util_pct, !c->slices)
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, c->limit_mw, 1)
GETTER(nvmlDeviceGetPowerManagementLimit, unsigned, c->limit_mw, 1)
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, uint64_t, c->throttle_reasons, 1)
GETTER(nvmlDeviceGetMigMode, unsigned, c->slices > 0, 1)
GETTER(nvmlDeviceGetMaxMigDeviceCount, unsigned, SLICES, 1)

int nvmlDeviceGetMigDeviceHandleByIndex(card *c, unsigned index, char **out) {
    if (index >= c->slices) return NOT_FOUND;
    *out = slice_uuids[c->minor][index];
    snprintf(*out, 48, "MIG-%u-%u", c->minor, index);
    return OK;
}

int nvmlDeviceGetPowerManagementLimitConstraints(card *c, unsigned *low, unsigned *high) {
    *low = c->min_limit_mw, *high = c->max_limit_mw;
    return OK;
}

int nvmlDeviceSetPowerManagementLimit(card *c, unsigned limit) {
    if (c->refuses_limits) return DENIED;
    if (limit < c->min_limit_mw || limit > c->max_limit_mw) return INVALID;
    if (!c->ignores_limits) c->limit_mw = limit;
    return OK;
}

#define PROCESSES(function, kind) \
    int function(card *c, unsigned *count, process *out) { \
        *count = c->pid && c->context == kind; \
        if (*count && !out) return TOO_SMALL; \
        if (*count) out->pid = c->pid; \
        return OK; \
    }

PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, 0)
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3, 1)
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3, 2)
