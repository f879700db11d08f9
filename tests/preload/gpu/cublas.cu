// Multiplies matrices of changing sizes. cuBLAS has a runtime of its own inside.
#include <cublas_v2.h>

#include "common.cuh"

int main() {
    for (int round = 0; round < 10; round++) {
        cublasHandle_t handle;
        MUST(cublasCreate(&handle));
        int n = 500 + 7 * round;
        std::vector<float> host(n * n);
        for (size_t i = 0; i < host.size(); i++) host[i] = i % 5;
        size_t bytes = host.size() * sizeof(float);
        float *a = (float *)device_block(bytes), *product = (float *)device_block(bytes);
        float one = 1, zero = 0;
        MUST(cudaMemcpy(a, host.data(), bytes, cudaMemcpyHostToDevice));
        MUST(cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_T, n, n, n, &one, a, n, a, n, &zero, product, n));
        MUST(cudaMemcpy(host.data(), product, bytes, cudaMemcpyDeviceToHost));
        long long sum = 0;
        for (float value : host) sum += (long long)value;
        SHOW(sum);
        MUST(cudaFree(a));
        MUST(cudaFree(product));
        MUST(cublasDestroy(handle));
    }
}
