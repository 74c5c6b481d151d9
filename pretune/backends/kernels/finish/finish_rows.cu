// The epilogue kernel's source with a scale for each row and each column.

template <class Product, class Rows, class Columns> struct Scaled {
    Product product;
    Rows rows;
    Columns columns;

    void load(${const Sizes& sizes, }REAL (&values)[SPAN], offset_t batch, offset_t row, offset_t column) const {
        REAL factors[SPAN];
        product.load(${sizes, }values, batch, row, column);
        columns.load(${sizes, }factors, batch, row, column);
#pragma unroll
        for (int j = 0; j < SPAN; j++) values[j] *= *rows.start(${sizes, }batch, row) * factors[j];
    }
};

#define source Scaled<decltype(product), decltype(row_scales), decltype(column_scales)>{product, row_scales, column_scales}
