/* A stand-in for libnvidia-ml.so.1, under the real nvidia-ml-py. It has healthy H100s.
 *
 * FAKE_NVML_<gpu>_<NAME> replaces a value at any time, and a negative one is an error's code.
 * FAKE_NVML_<gpu>_ALL does so for every query, as -15 does for a GPU that has fallen off the bus.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_FOUND = 6 };
typedef unsigned int uint;
typedef unsigned long long count;

static long long value_of(void *handle, const char *name, long long usual) {
    const char *names[] = {"ALL", name};
    for (int index = 0; index < 2; index++) {
        char variable[64];
        snprintf(variable, sizeof variable, "FAKE_NVML_%ld_%s", (long)handle - 1, names[index]);
        const char *text = getenv(variable);
        if (text) return atoll(text);
    }
    return usual;
}

#define ANSWER(out, name, usual)                           \
    do {                                                   \
        long long value = value_of(handle, name, usual);   \
        if (value < 0) return (int)-value;                 \
        *(out) = value;                                    \
    } while (0)
#define QUERY(function, type, name, usual) \
    int function(void *handle, type *out) { ANSWER(out, name, usual); return SUCCESS; }

int nvmlInitWithFlags(uint flags) { return getenv("FAKE_NVML_NO_DRIVER") ? 9 : SUCCESS; }
const char *nvmlErrorString(int code) { return "an error"; }

int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) {
    if (strncmp(uuid, "GPU-", 4)) return NOT_FOUND;
    *handle = (void *)(atol(uuid + 4) + 1);
    return SUCCESS;
}
int nvmlSystemGetDriverVersion(char *text, uint size) {
    snprintf(text, size, "580.65.06");
    return SUCCESS;
}
int nvmlDeviceGetVbiosVersion(void *handle, char *text, uint size) {
    snprintf(text, size, "96.00.99.00.01");
    return SUCCESS;
}

QUERY(nvmlDeviceGetEnforcedPowerLimit, uint, "POWER_LIMIT", 700000)
QUERY(nvmlDeviceGetPowerUsage, uint, "POWER", 690000)
QUERY(nvmlDeviceGetCurrentClocksEventReasons, count, "REASONS", 4)
QUERY(nvmlDeviceGetCurrPcieLinkGeneration, uint, "GENERATION", 5)
QUERY(nvmlDeviceGetCurrPcieLinkWidth, uint, "LANES", 16)
QUERY(nvmlDeviceGetMaxPcieLinkWidth, uint, "MOST_LANES", 16)
QUERY(nvmlDeviceGetPcieReplayCounter, uint, "REPLAYS", 3)

int nvmlDeviceGetClockInfo(void *handle, uint kind, uint *out) {
    ANSWER(out, kind == 1 ? "CLOCK" : "OTHER_CLOCK", kind == 1 ? 1755 : 2619);
    return SUCCESS;
}
int nvmlDeviceGetTemperature(void *handle, uint sensor, uint *out) {
    ANSWER(out, "TEMPERATURE", 64);
    return SUCCESS;
}
int nvmlDeviceGetEccMode(void *handle, uint *current, uint *pending) {
    ANSWER(current, "ECC", 1);
    *pending = *current;
    return SUCCESS;
}
int nvmlDeviceGetTotalEccErrors(void *handle, uint is_uncorrected, uint is_lifetime, count *out) {
    /* Any GPU may have had errors before its last reset. */
    if (is_lifetime) *out = 7;
    else ANSWER(out, is_uncorrected ? "UNCORRECTED" : "CORRECTED", 0);
    return SUCCESS;
}
int nvmlDeviceGetRemappedRows(void *handle, uint *corrected, uint *uncorrected, uint *pending,
                              uint *failed) {
    ANSWER(corrected, "ROWS", 0);
    *uncorrected = 0;
    ANSWER(pending, "REMAP_PENDING", 0);
    ANSWER(failed, "REMAP_FAILED", 0);
    return SUCCESS;
}
int nvmlDeviceGetNvLinkState(void *handle, uint link, uint *is_active) {
    uint links;
    if (link >= 18) return INVALID_ARGUMENT;
    ANSWER(&links, "LINKS", 18);
    *is_active = link < links;
    return SUCCESS;
}
int nvmlDeviceGetNvLinkErrorCounter(void *handle, uint link, uint counter, count *out) {
    ANSWER(out, "LINK_ERRORS", 0);
    return SUCCESS;
}
