
#define KILN_NO_KEY {{ cells.NO_KEY }}l

inline long kiln_floor_divide(long n, long d) {
  const long quotient = n / d;
  return quotient * d > n ? quotient - 1 : quotient;
}

inline long kiln_key(const thread long (&cell)[4]) {
  ulong key = 0;
  KILN_EACH(axis, 4) key = key * {{ cells.RADIX }}ul + ulong(cell[axis]);
  return long(key % ulong(KILN_NO_KEY));
}
