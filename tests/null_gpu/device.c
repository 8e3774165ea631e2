/* A CUDA driver and runtime, cuBLAS, cuDNN and NCCL that accept every call and compute nothing.
 *
 * It is preloaded, so torch's real host code runs on top of it. Each launch, copy, collective and
 * wait is a line in $NULL_CUDA_LOG. library.py adds a stub that returns success for every call that
 * is not here. A function leaves out the trailing parameters that it does not read.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <search.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef void *Handle;
typedef struct { unsigned x, y, z; } Dim3;

/* Defines a call that only gives a value back. */
#define GIVES(name, type, value) int name(type *out) { *out = (type)(value); return 0; }

static int setting(const char *name, int usual) {
    return getenv(name) ? atoi(getenv(name)) : usual;
}

/* The log */

static FILE *log_file;

/* A warm job calls it, since the process that it was forked from has no log. */
__attribute__((constructor)) void null_cuda_open_log(void) {
    if (log_file) return;
    log_file = getenv("NULL_CUDA_LOG") ? fopen(getenv("NULL_CUDA_LOG"), "ae") : NULL;
}

static int record(const char *format, ...) {
    if (!log_file) return 0;
    va_list rest;
    va_start(rest, format);
    vfprintf(log_file, format, rest);
    va_end(rest);
    return 0;
}

void null_cuda_note(const char *text) {
    record("%s\n", text);
    if (log_file) fflush(log_file);
}

/* The device */

typedef struct { int sm; const char *name; size_t mib; int multiprocessors, shared_bytes; } Model;

/* The memory is what CUDA reports, which is a little less than nvidia-smi's figure. */
static const Model MODELS[] = {
    {80, "NVIDIA A100-SXM4-80GB (null device)", 81152, 108, 167936},
    {90, "NVIDIA H100 80GB HBM3 (null device)", 81079, 132, 233472},
    {100, "NVIDIA B200 (null device)", 182632, 148, 233472},
};

static const Model *model(void) {
    static const Model *chosen;
    for (int index = 0; !chosen && index < 3; index++)
        if (MODELS[index].sm == setting("NULL_CUDA_SM", 90)) chosen = &MODELS[index];
    if (chosen) return chosen;
    fputs("NULL_CUDA_SM must be 80 (A100), 90 (H100) or 100 (B200).\n", stderr);
    _exit(2);
}

static __thread int current_device;

GIVES(cudaGetDeviceCount, int, setting("NULL_CUDA_GPUS", 8))
GIVES(cudaGetDevice, int, current_device)
GIVES(cudaDriverGetVersion, int, 13020)
GIVES(cudaRuntimeGetVersion, int, 13020)
GIVES(cuDriverGetVersion, int, 13020)
GIVES(cuCtxGetCurrent, Handle, 1)
GIVES(cuCtxGetDevice, int, current_device)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDevicePrimaryCtxRetain, Handle, 1)

int cudaSetDevice(int index) {
    if (index >= setting("NULL_CUDA_GPUS", 8)) return cudaErrorInvalidDevice;
    current_device = index;
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = 1;
    return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int index) {
    *out = (struct cudaDeviceProp){
        .totalGlobalMem = model()->mib << 20,
        .major = model()->sm / 10,
        .minor = model()->sm % 10,
        .warpSize = 32,
        .multiProcessorCount = model()->multiprocessors,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {0x7fffffff, 65535, 65535},
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = model()->shared_bytes - 1024,
        .sharedMemPerMultiprocessor = model()->shared_bytes,
        .l2CacheSize = 50 << 20,
        .memoryBusWidth = 5120,
        .pciBusID = index + 1,
        .uuid = {{index + 1}},
    };
    strcpy(out->name, model()->name);
    return 0;
}

int cudaDeviceGetAttribute(int *out, int which) {
    struct cudaDeviceProp gpu;
    cudaGetDeviceProperties(&gpu, 0);
    const int values[256] = {
        [cudaDevAttrMaxThreadsPerBlock] = gpu.maxThreadsPerBlock,
        [cudaDevAttrMaxBlockDimX] = gpu.maxThreadsDim[0],
        [cudaDevAttrMaxBlockDimY] = gpu.maxThreadsDim[1],
        [cudaDevAttrMaxBlockDimZ] = gpu.maxThreadsDim[2],
        [cudaDevAttrMaxGridDimX] = gpu.maxGridSize[0],
        [cudaDevAttrMaxGridDimY] = gpu.maxGridSize[1],
        [cudaDevAttrMaxGridDimZ] = gpu.maxGridSize[2],
        [cudaDevAttrMaxSharedMemoryPerBlock] = gpu.sharedMemPerBlock,
        [cudaDevAttrWarpSize] = gpu.warpSize,
        [cudaDevAttrMaxRegistersPerBlock] = gpu.regsPerBlock,
        [cudaDevAttrClockRate] = 1980000,
        [cudaDevAttrMultiProcessorCount] = gpu.multiProcessorCount,
        [cudaDevAttrMemoryClockRate] = 2619000,
        [cudaDevAttrGlobalMemoryBusWidth] = gpu.memoryBusWidth,
        [cudaDevAttrL2CacheSize] = gpu.l2CacheSize,
        [cudaDevAttrMaxThreadsPerMultiProcessor] = gpu.maxThreadsPerMultiProcessor,
        [cudaDevAttrComputeCapabilityMajor] = gpu.major,
        [cudaDevAttrComputeCapabilityMinor] = gpu.minor,
        [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = gpu.sharedMemPerMultiprocessor,
        [cudaDevAttrMaxRegistersPerMultiprocessor] = gpu.regsPerMultiprocessor,
        [cudaDevAttrMaxSharedMemoryPerBlockOptin] = gpu.sharedMemPerBlockOptin,
        [cudaDevAttrMaxBlocksPerMultiprocessor] = gpu.maxBlocksPerMultiProcessor,
    };
    *out = which < 256 ? values[which] : 0;
    return 0;
}

int cuDeviceGetAttribute(int *out, int which) { return cudaDeviceGetAttribute(out, which); }

int cudaGetDriverEntryPointByVersion(const char *name, Handle *out, int version, long flags,
                                     int *is_missing) {
    *out = dlsym(RTLD_DEFAULT, name);
    if (is_missing) *is_missing = !*out;
    return 0;
}

/* Memory is address space that crashes the host if it touches it, and runs out as a GPU's does. */

typedef struct { Handle key; size_t value; } Entry;

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static Handle table;

static int by_key(const void *left, const void *right) {
    Handle a = ((const Entry *)left)->key, b = ((const Entry *)right)->key;
    return (a > b) - (a < b);
}

/* Holds each allocation's size, and each kernel's name, by its address. */
static size_t *entry(Handle key) {
    Entry wanted = {key, 0};
    pthread_mutex_lock(&table_lock);
    Entry **found = tfind(&wanted, &table, by_key);
    if (!found)
        found = tsearch(memcpy(malloc(sizeof wanted), &wanted, sizeof wanted), &table, by_key);
    size_t *value = &(*found)->value;
    pthread_mutex_unlock(&table_lock);
    return value;
}

/* From the start, it holds what the estimate allows for CUDA's context and NCCL's buffers. */
static atomic_size_t used_bytes = 1600000000;

static int take(size_t size) {
    if (used_bytes + size > model()->mib << 20) return cudaErrorMemoryAllocation;
    used_bytes += size;
    return 0;
}

int cuMemAddressReserve(Handle *out, size_t size) {
    const size_t page = 2 << 20;
    char *start = mmap(NULL, size + page, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    *out = start + (page - (size_t)start % page);
    return start == MAP_FAILED ? cudaErrorMemoryAllocation : 0;
}

int cudaMalloc(Handle *out, size_t size) {
    int error = take(size) ?: cuMemAddressReserve(out, size);
    if (!error) *entry(*out) = size;
    return error;
}

int cudaFree(Handle start) {
    used_bytes -= *entry(start);
    *entry(start) = 0;
    return 0;
}

int cuMemCreate(Handle *out, size_t size) {
    int error = take(size);
    if (!error) *entry(*out = malloc(1)) = size;
    return error;
}

int cuMemRelease(Handle memory) { return cudaFree(memory); }
GIVES(cuMemGetAllocationGranularity, size_t, 2 << 20)

int cudaMemGetInfo(size_t *spare, size_t *total) {
    *total = model()->mib << 20;
    *spare = *total - used_bytes;
    return 0;
}

int cudaHostAlloc(Handle *out, size_t size) { return posix_memalign(out, 4096, size); }

int cudaFreeHost(Handle start) {
    free(start);
    return 0;
}

/* What the host reads back is zero, except that a lone int32 is 1: a pipeline's ranks vote so. */
int cudaMemcpyAsync(char *to, Handle from, size_t size, int kind) {
    if (kind == cudaMemcpyDeviceToHost && size) {
        memset(to, 0, size);
        *to = size == 4;
    }
    const char *names[] = {"on_host", "to_device", "to_host", "on_device", "on_device"};
    return record("copy %s %zu\n", names[kind], size);
}

int cudaMemsetAsync(Handle to, int value, size_t size) { return record("copy memset %zu\n", size); }

int cudaPointerGetAttributes(struct cudaPointerAttributes *out) {
    memset(out, 0, sizeof *out);
    return 0;
}

int cuPointerGetAttribute(Handle *out, int which, Handle pointer) {
    const int device_pointer = 3;
    if (which == device_pointer) *out = pointer;
    return 0;
}

/* Streams and events. An event holds the host's time in milliseconds. */

GIVES(cudaStreamCreateWithPriority, Handle, malloc(1))
GIVES(cudaStreamCreateWithFlags, Handle, malloc(1))
GIVES(cudaEventCreateWithFlags, Handle, calloc(1, sizeof(double)))
GIVES(cudaEventCreate, Handle, calloc(1, sizeof(double)))

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    *highest = -5;
    return 0;
}

int cudaStreamIsCapturing(Handle stream, int *out) { return *out = 0; }
int cudaStreamGetCaptureInfo(Handle stream, int *out) { return *out = 0; }

int cudaEventRecord(double *event) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return 0;
}

int cudaEventRecordWithFlags(double *event) { return cudaEventRecord(event); }

int cudaEventElapsedTime(float *out, double *from, double *to) {
    *out = *to - *from;
    return 0;
}

int cudaStreamSynchronize(void) { return record("wait stream\n"); }
int cudaEventSynchronize(void) { return record("wait event\n"); }
int cudaDeviceSynchronize(void) { return record("wait device\n"); }

/* Kernels. The runtime knows one by its host function, and the driver by its name. */

static __thread Dim3 next_grid, next_block;
static __thread int last_error;

static int launch(const char *name, Dim3 grid) {
    record("kernel %s\n", name ?: "unnamed");
    if (grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536) return 0;
    return last_error = cudaErrorInvalidConfiguration;
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

Handle __cudaRegisterFatBinary(Handle binary) { return binary; }
void __cudaRegisterFunction(Handle binary, Handle host, char *name) { *entry(host) = (size_t)name; }

int __cudaPushCallConfiguration(Dim3 grid, Dim3 block) {
    next_grid = grid;
    next_block = block;
    return 0;
}

int __cudaPopCallConfiguration(Dim3 *grid, Dim3 *block) {
    *grid = next_grid;
    *block = next_block;
    return 0;
}

int __cudaGetKernel(Handle *out, Handle host) {
    *out = host;
    return 0;
}

int cudaLaunchKernel(Handle host, Dim3 grid) { return launch((char *)*entry(host), grid); }
int __cudaLaunchKernel(Handle host, Dim3 grid) { return cudaLaunchKernel(host, grid); }
int cudaLaunchKernelExC(Dim3 *config, Handle host) { return cudaLaunchKernel(host, *config); }

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
    int sm = model()->sm;
    *out = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = sm, .binaryVersion = sm};
    return 0;
}

GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cuModuleLoad, Handle, 1)
GIVES(cuModuleLoadData, Handle, 1)
GIVES(cuModuleLoadDataEx, Handle, 1)

int cuModuleGetFunction(char **out, Handle module, const char *name) {
    *out = strdup(name);
    return 0;
}

int cuFuncGetAttribute(int *out, int which) {
    enum { MAX_THREADS = 0, REGISTERS = 4 };
    *out = which == MAX_THREADS ? 1024 : which == REGISTERS ? 32 : 0;
    return 0;
}

int cuLaunchKernel(char *name, unsigned x, unsigned y, unsigned z) {
    return launch(name, (Dim3){x, y, z});
}

int cuLaunchKernelEx(Dim3 *config, char *name) { return launch(name, *config); }

/* cuBLAS, cuDNN and CUPTI */

GIVES(cublasCreate_v2, Handle, 1)
GIVES(cublasLtCreate, Handle, 1)
GIVES(cublasLtMatmulDescCreate, Handle, 1)
GIVES(cublasLtMatmulPreferenceCreate, Handle, 1)
GIVES(cublasLtMatrixLayoutCreate, Handle, 1)
GIVES(cudnnCreate, Handle, 1)

#define GEMM(name, kind)                                                       \
    int name(Handle blas, int left_op, int right_op, int m, int n, int k) {    \
        return record("gemm " kind " %d %d %d\n", m, n, k);                    \
    }
GEMM(cublasGemmEx, "plain")
GEMM(cublasSgemm_v2, "fp32")
GEMM(cublasGemmStridedBatchedEx, "batched")
GEMM(cublasSgemmStridedBatched, "batched_fp32")

int cublasLtMatmul(void) { return record("gemm lt\n"); }

int cublasLtMatmulAlgoGetHeuristic(Handle blas, Handle operation, Handle a, Handle b, Handle c,
                                   Handle d, Handle preference, int wanted, Handle results,
                                   int *count) {
    const size_t result_bytes = 96;
    memset(results, 0, result_bytes);
    *count = 1;
    return 0;
}

int cudnnBackendCreateDescriptor(int kind, Handle *out) {
    *out = malloc(1);
    return 0;
}

/* Every list of engines has one, and every number is zero. */
int cudnnBackendGetAttribute(Handle descriptor, int which, int type, long wanted, long *count,
                             Handle out) {
    enum { HANDLE = 0, DATA_TYPE = 1, BOOLEAN = 2, INT64 = 3, DESCRIPTOR = 15 };
    if (count) *count = type == DESCRIPTOR || type == INT64 || type == HANDLE;
    if (type != DESCRIPTOR && wanted && out)
        memset(out, 0, type == INT64 ? 8 : type == DATA_TYPE || type == BOOLEAN ? 1 : 4);
    return 0;
}

int cudnnBackendExecute(void) { return record("cudnn\n"); }

int cuptiGetResultString(int status, const char **out) {
    *out = "the null device has no CUPTI";
    return 0;
}

/* NCCL. No rank hears from another, so a communicator is just a size and a rank. */

typedef struct { int size, rank; } Communicator;
typedef struct { char bytes[128]; } UniqueId;

int ncclCommInitRankScalable(Communicator **out, int size, int rank) {
    *out = malloc(sizeof **out);
    **out = (Communicator){size, rank};
    return record("communicator %d\n", size);
}

int ncclCommInitRankConfig(Communicator **out, int size, UniqueId id, int rank) {
    return ncclCommInitRankScalable(out, size, rank);
}

/* NCCL learns the new size from the other ranks. Here null_patches.py tells it. */
int ncclCommSplit(Communicator *parent, int color, int key, Communicator **out) {
    *out = NULL;
    if (color < 0) return 0;
    return ncclCommInitRankScalable(out, setting("NULL_CUDA_SPLIT", parent->size), key);
}

int ncclCommCount(Communicator *communicator, int *out) {
    *out = communicator->size;
    return 0;
}

int ncclCommUserRank(Communicator *communicator, int *out) {
    *out = communicator->rank;
    return 0;
}

int ncclCommGetAsyncError(Handle communicator, int *out) { return *out = 0; }

#define COLLECTIVE(name)                                              \
    int nccl##name(Handle from, Handle to, size_t count, int type) {  \
        return record("nccl " #name " %zu type %d\n", count, type);   \
    }
COLLECTIVE(AllGather)
COLLECTIVE(AllReduce)
COLLECTIVE(AlltoAll)
COLLECTIVE(Broadcast)
COLLECTIVE(Bcast)
COLLECTIVE(ReduceScatter)

/* The sends and receives of a group are one kernel, as in an all-to-all. */
static __thread int group_depth, sends, receives;

static int end_transfers(void) {
    if (group_depth || sends + receives == 0) return 0;
    record("nccl SendRecv %d sends %d receives\n", sends, receives);
    return sends = receives = 0;
}

int ncclGroupStart(void) {
    group_depth++;
    return 0;
}

int ncclGroupEnd(void) {
    group_depth--;
    return end_transfers();
}

int ncclSend(void) {
    sends++;
    return end_transfers();
}

int ncclRecv(void) {
    receives++;
    return end_transfers();
}
