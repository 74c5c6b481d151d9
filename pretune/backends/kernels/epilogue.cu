// A convolution's epilogue, for the definitions of conv_ending.py. Its pointers are a kernel's last parameters.

#if BIAS && RESIDUAL
#define AND_EPILOGUE , const T* __restrict__ bias, const T* __restrict__ residual
#elif BIAS
#define AND_EPILOGUE , const T* __restrict__ bias
#elif RESIDUAL
#define AND_EPILOGUE , const T* __restrict__ residual
#else
#define AND_EPILOGUE
#endif

// Of a sum that has its bias.
inline float finished(float value, float skipped) {
    value = activate<ACTIVATION, float>(RESIDUAL == 1 ? value + skipped : value, NEGATIVE_SLOPE);
    return RESIDUAL == 2 ? value + skipped : value;
}
