# make -C bench/preload OUT=FOLDER builds the programs that run.py times.
OUT = ../../build/preload
NVCC ?= nvcc
NVCCFLAGS ?= -O2 -arch=native

all: $(OUT)/pair $(OUT)/threads $(OUT)/thrust_loop

$(OUT)/%: %.cu
	mkdir -p $(OUT)
	$(NVCC) $(NVCCFLAGS) $< -o $@
