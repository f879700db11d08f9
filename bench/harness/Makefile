# Run by suite/build.py in a folder for objects. It sets SOURCE, OUT, PYTHON, and the folders of CUDA and the peers.
VPATH = $(SOURCE) $(SOURCE)/allocators
CXXFLAGS = -std=c++20 -O2 -DNDEBUG -Wall -Wextra -pthread -MMD $(INCLUDES) -isystem $(CUDA)/include
COMMON = main.o harness.o replay.o churn.o cached.o neighbours.o bandwidth.o pinned.o

vralloc.o: INCLUDES = -I$(SOURCE)/../../include
cub.o: INCLUDES = -isystem $(CCCL)/include/cccl
rmm.o: INCLUDES = -isystem $(RMM)/include -isystem $(RMM)/include/rapids -isystem $(LOGGER)/include
torch.o: INCLUDES = -isystem $(TORCH)/include

$(OUT)/bin/vralloc: LIBS = -l:libvralloc.so.1 -ldl
$(OUT)/bin/rmm: LIBS = -lrmm -lrapids_logger
$(OUT)/bin/torch: LIBS = -L$(TORCH)/lib -lc10 -lc10_cuda -Wl,--allow-shlib-undefined

$(OUT)/bin/%: %.o $(COMMON)
	$(CXX) -s -pthread $^ -o $@ -L$(OUT)/lib $(LIBS) -l:libcudart.so.13 -Wl,-rpath,'$$ORIGIN/../lib'

PACKAGE = $(SOURCE)/../../python
libvralloc_torch-%.so: $(wildcard $(SOURCE)/../../torch_shim/*) $(SOURCE)/../../include/vralloc.h
	$(PYTHON) $(PACKAGE)/tools/prebuild_shim.py $* $(TORCH) $(CUDA)/include .

.SECONDARY:
-include $(wildcard *.d)
