/* What torch asks of NVML, beside what the node checks ask of it. */
#include "../support/nvml.c"

enum { NOT_SUPPORTED = 3 };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(uint *out) {
    *out = atoi(getenv("NULL_CUDA_GPUS") ?: "8");
    return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, void **handle) {
    *handle = (void *)1;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void *handle, uint *processes) {
    *processes = 0;
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *out) {
    *out = 13020;
    return SUCCESS;
}

/* The GPUs are in no fabric of several nodes, so its state stays zero. */
int nvmlDeviceGetGpuFabricInfoV(void) { return SUCCESS; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
