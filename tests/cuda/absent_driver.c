/* Stands in for libcuda.so.1 while cuDNN builds plans without a GPU. It compiles each kernel for real, and
 * then wants to load it. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#define EXPORTED __attribute__((visibility("default")))

static char handle;

EXPORTED int cuLibraryLoadData(void **library) { return *library = &handle, 0; }
EXPORTED int cuLibraryGetKernel(void **kernel) { return *kernel = &handle, 0; }
EXPORTED int cuLibraryUnload(void) { return 0; }

/* cuDNN looks these up too, and takes no driver that lacks one. */
#define UNSUPPORTED(name) \
    EXPORTED int name(void) { return 801; }

UNSUPPORTED(cuCtxGetCurrent)
UNSUPPORTED(cuCtxGetLimit)
UNSUPPORTED(cuCtxPopCurrent)
UNSUPPORTED(cuCtxPushCurrent)
UNSUPPORTED(cuDeviceGet)
UNSUPPORTED(cuDeviceGetCount)
UNSUPPORTED(cuDriverGetVersion)
UNSUPPORTED(cuGetErrorName)
UNSUPPORTED(cuGetErrorString)
UNSUPPORTED(cuKernelGetAttribute)
UNSUPPORTED(cuKernelSetAttribute)
UNSUPPORTED(cuLaunchCooperativeKernel)
UNSUPPORTED(cuLaunchKernel)
UNSUPPORTED(cuLaunchKernelEx)
UNSUPPORTED(cuLibraryLoadFromFile)
UNSUPPORTED(cuLinkAddData)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate)
UNSUPPORTED(cuLinkDestroy)
UNSUPPORTED(cuOccupancyMaxPotentialClusterSize)
UNSUPPORTED(cuStreamGetCtx)
