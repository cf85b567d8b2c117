// The SMALL workloads as hand-written CUDA kernels: a thread for each lane, its state in registers.
// Each takes the number of lanes, their parameters, and an array for each leaf of the result.
// They need no header, so that NVRTC compiles them without a toolkit.

#define KERNEL extern "C" __global__ void

template <typename T, int N, typename Field>
__device__ inline void rk4(T (&y)[N], T h, Field field) {
    T k1[N], k2[N], k3[N], k4[N], at[N];
    field(y, k1);
    for (int i = 0; i < N; i++) at[i] = y[i] + h / 2 * k1[i];
    field(at, k2);
    for (int i = 0; i < N; i++) at[i] = y[i] + h / 2 * k2[i];
    field(at, k3);
    for (int i = 0; i < N; i++) at[i] = y[i] + h * k3[i];
    field(at, k4);
    for (int i = 0; i < N; i++) y[i] += h / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i]);
}

KERNEL van_der_pol(int lanes, const double* mus, double* ts, double* ys, double* hs) {
    int lane = blockIdx.x * blockDim.x + threadIdx.x;
    if (lane >= lanes) return;
    double mu = mus[lane], t = 0, y[2] = {2, 0}, h = 1e-3;
    auto field = [mu](const double* y, double* slope) {
        slope[0] = y[1];
        slope[1] = mu * (1 - y[0] * y[0]) * y[1] - y[0];
    };
    while (t < 20) {
        double k1[2], k2[2], k3[2], k4[2], at[2], squares = 0;
        h = fmin(h, 20 - t);
        field(y, k1);
        for (int i = 0; i < 2; i++) at[i] = y[i] + h / 2 * k1[i];
        field(at, k2);
        for (int i = 0; i < 2; i++) at[i] = y[i] + 0.75 * h * k2[i];
        field(at, k3);
        for (int i = 0; i < 2; i++)
            at[i] = y[i] + h * (2 * k1[i] + 3 * k2[i] + 4 * k3[i]) * (1. / 9);
        field(at, k4);
        for (int i = 0; i < 2; i++) {
            double error = h * (-5. / 72 * k1[i] + 1. / 12 * k2[i] + 1. / 9 * k3[i] - k4[i] / 8);
            double scaled = error / (1e-4 + 1e-4 * fabs(y[i]));
            squares += scaled * scaled;
        }
        double ratio = sqrt(squares / 2);
        if (ratio <= 1) t += h, y[0] = at[0], y[1] = at[1];
        h *= fmin(fmax(0.9 * pow(ratio, -1. / 3), 0.2), 5.);
    }
    ts[lane] = t, ys[2 * lane] = y[0], ys[2 * lane + 1] = y[1], hs[lane] = h;
}

KERNEL escape_time(int lanes, const double* cs, double* xs) {
    int lane = blockIdx.x * blockDim.x + threadIdx.x;
    if (lane >= lanes) return;
    double c = cs[lane], x = 0;
    while (x <= 2) x = x * x + c;
    xs[lane] = x;
}

KERNEL lorenz(int lanes, const float* rhos, int* counts, float* ys) {
    int lane = blockIdx.x * blockDim.x + threadIdx.x;
    if (lane >= lanes) return;
    float rho = rhos[lane], y[3] = {1, 0, 0};
    int count = 0;
    for (; count < 1000; count++)
        rk4(y, 0.001f, [rho](const float* y, float* slope) {
            slope[0] = 10 * (y[1] - y[0]);
            slope[1] = y[0] * (rho - y[2]) - y[1];
            slope[2] = y[0] * y[1] - 8.f / 3 * y[2];
        });
    counts[lane] = count;
    for (int i = 0; i < 3; i++) ys[3 * lane + i] = y[i];
}

KERNEL pendulum(int lanes, const double* drives, double* ts, double* ys) {
    int lane = blockIdx.x * blockDim.x + threadIdx.x;
    if (lane >= lanes) return;
    double drive = drives[lane], t = 0, y[4] = {0, 0, 0, 0};
    for (; t < 20 && fabs(y[1]) <= 3; t += 0.01)
        rk4(y, 0.01, [drive](const double* y, double* slope) {
            slope[0] = y[2];
            slope[1] = y[3];
            slope[2] = sin(y[1] - y[0]) - 2 * sin(y[0]);
            slope[3] = drive * cos(y[0]) - sin(y[1]) - 0.05 * y[3];
        });
    ts[lane] = t;
    for (int i = 0; i < 4; i++) ys[4 * lane + i] = y[i];
}
