# Builds the programs of test_gpu.py. The MPI ones are a target of their own.
ROOT = ../../..
OUT = $(ROOT)/build/preload
LIBRARY_FOLDER ?= $(ROOT)/target/release
NVCC ?= nvcc
NVCCFLAGS ?= -O2 -arch=native
MPIFLAGS ?= $(addprefix -I,$(shell mpicc --showme:incdirs)) $(addprefix -L,$(shell mpicc --showme:libdirs))
BUILD = mkdir -p $(OUT) && $(NVCC) $(NVCCFLAGS) $< -o $@

all: $(addprefix $(OUT)/,behaviour driver_api ipc cublas crowd thrust_loop thrust_loop_shared)
all: $(addprefix $(OUT)/,ordered ordered_shared ordered_per_thread full_card)
mpi: $(OUT)/mpi $(OUT)/mpi_linked
.PHONY: all mpi

$(OUT)/behaviour $(OUT)/ordered $(OUT)/full_card: LINK = -lcuda
$(OUT)/cublas: LINK = -lcublas
$(OUT)/mpi: LINK = $(MPIFLAGS) -lmpi

$(OUT)/%: %.cu common.cuh
	$(BUILD) $(LINK)
$(OUT)/ordered_shared: ordered.cu common.cuh
	$(BUILD) -lcuda -cudart shared
$(OUT)/ordered_per_thread: ordered.cu common.cuh
	$(BUILD) -lcuda --default-stream per-thread
$(OUT)/driver_api: driver_api.c
	$(BUILD) -cudart none -lcuda
$(OUT)/mpi_linked: mpi.cu common.cuh
	$(BUILD) $(MPIFLAGS) -lmpi -DLINKED -I$(ROOT)/include -L$(LIBRARY_FOLDER) -Xlinker -rpath,$(abspath $(LIBRARY_FOLDER)) -lvralloc
$(OUT)/thrust_loop: $(ROOT)/bench/preload/thrust_loop.cu
	$(BUILD)
$(OUT)/thrust_loop_shared: $(ROOT)/bench/preload/thrust_loop.cu
	$(BUILD) -cudart shared
