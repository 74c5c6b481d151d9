// Element types and activations for every kernel. No headers: with them NVRTC takes ten times as long.

typedef INDEX offset_t;
typedef unsigned INDEX position_t;
typedef unsigned char u8;
typedef float f32;
typedef double f64;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };

// N elements that one instruction loads or stores.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };

inline float widen(u8 x) { return x; }
inline float widen(f32 x) { return x; }
inline double widen(f64 x) { return x; }
inline float widen(bf16 x) { return __uint_as_float((unsigned)x.bits << 16); }
inline float widen(f16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
inline float widen(e5m2 x) { return widen(f16{(unsigned short)(x.bits << 8)}); }
inline float widen(e4m3 x) {
    if ((x.bits & 0x7f) == 0x7f) return __uint_as_float(0x7fffffff);
    return 256.0f * widen(f16{(unsigned short)((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)});
}

inline void narrow(f32& y, float x) { y = x; }
inline void narrow(f64& y, double x) { y = x; }
inline void narrow(f16& y, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }
inline void narrow(bf16& y, float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
    const unsigned bits = __float_as_uint(x);
    y.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

enum Activation { identity, relu, leaky_relu, sigmoid, swish, gelu, drelu, dgelu };

inline float logistic(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
inline double logistic(double x) { return 1.0 / (1.0 + exp(-x)); }

// The tanh form of GELU is x times this.
template <class R> R gelu_gate(R x) { return logistic(R(1.5957691216057308) * (x + R(0.044715) * x * x * x)); }

template <class R> R gelu_slope(R x) {
    const R gate = gelu_gate(x);
    return gate + x * gate * (1 - gate) * R(1.5957691216057308) * (1 + R(3 * 0.044715) * x * x);
}

template <Activation A, class R> R activate(R x, R negative_slope) {
    if (A == relu) return x < 0 ? R(0) : x;  // in this order, so that NaN passes
    if (A == leaky_relu) return x < 0 ? x * negative_slope : x;
    if (A == sigmoid) return logistic(x);
    if (A == swish) return x * logistic(x);
    if (A == gelu) return x * gelu_gate(x);
    return x;
}
