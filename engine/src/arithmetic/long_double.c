/* Rust has no long double: it is x87's 80-bit format on x86-64, and binary128 on aarch64. */

_Static_assert(sizeof(long double) == 16, "the engine gives a long double 16 bytes");

void oxfab_long_double_set(long double *target, int value) { *target = value; }
void oxfab_long_double_add(long double *target, const long double *operand) { *target += *operand; }
void oxfab_long_double_subtract(long double *target, const long double *operand) { *target -= *operand; }
void oxfab_long_double_multiply(long double *target, const long double *operand) { *target *= *operand; }

/* -1, 0 or 1, or 2 if the two are unordered. */
int oxfab_long_double_compare(const long double *left, const long double *right)
{
	return *left < *right ? -1 : *left == *right ? 0 : *left > *right ? 1 : 2;
}
