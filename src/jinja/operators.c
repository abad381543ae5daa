/* Arithmetic and comparison, by Python's rules, except that integers have 64 bits. */
#include <math.h>

#include "jinja/text.h"

/* Stands before the data of a growable value. Templates build long strings and lists by adding to them in a
 * loop; writing behind the newest version leaves the older ones intact, and keeps that linear. */
typedef struct {
    size_t used, capacity;
    bool is_mixed; /* a string's bytes of trust follow the capacity */
} Room;

static size_t unit_bytes(Value value) { return value.kind == KIND_STRING ? 1 : sizeof(Value); }

Value value_concatenate(Run *run, Value a, Value b) {
    if (b.size == 0) return a;
    bool is_string = a.kind == KIND_STRING;
    if (is_string && a.size == 0)
        a = (Value){.kind = a.kind, .markup = a.markup, .trust = b.trust, .text = ""};
    bool is_mixed = is_string && !trust_is_same(a, b);
    size_t left = a.size * unit_bytes(a), right = b.size * unit_bytes(b);
    Room *room = a.growable ? (Room *)a.text - 1 : NULL;
    uint8_t trust = is_string ? a.trust : 0;
    if (!a.growable || room->used != left || room->capacity - left < right || room->is_mixed != is_mixed) {
        size_t capacity = left + right + (a.growable ? left : 0);
        if (is_mixed) {
            trust = trust_power(capacity);
            capacity = (size_t)1 << trust;
        }
        room = run_allocate(run, sizeof *room + capacity * (1 + is_mixed), 1);
        *room = (Room){.capacity = capacity, .is_mixed = is_mixed};
        if (left) memcpy(room + 1, a.text, left);
        if (left && is_mixed) trust_copy((uint8_t *)(room + 1) + capacity, a);
    }
    memcpy((char *)(room + 1) + left, b.text, right);
    if (is_mixed) trust_copy((uint8_t *)(room + 1) + room->capacity + left, b);
    room->used = left + right;
    return (Value){.kind = a.kind,
                   .trust = trust,
                   .markup = a.markup,
                   .growable = true,
                   .size = a.size + b.size,
                   .text = (const char *)(room + 1)};
}

static Value repeat(Run *run, Value value, int64_t times) {
    size_t bytes = value.size * unit_bytes(value), count = times > 0 && bytes ? (size_t)times : 0;
    char *data = run_allocate(run, count, bytes);
    run_charge(run, count / 4 + bytes / 8); /* trust_least may read the whole value */
    for (size_t i = 0; i < count; i++) memcpy(data + i * bytes, value.text, bytes);
    return (Value){.kind = value.kind,
                   .markup = value.markup,
                   .size = value.size * count,
                   .text = data,
                   .trust = value.kind == KIND_STRING ? trust_least(value) : 0};
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent >>= 1) {
        if (exponent & 1 && __builtin_mul_overflow(*result, base, result)) return true;
        if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return true;
    }
    return false;
}

static Value operate_on_integers(Run *run, Operator op, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflow = false;
    switch (op) {
    case OP_ADD: overflow = __builtin_add_overflow(a, b, &result); break;
    case OP_SUBTRACT: overflow = __builtin_sub_overflow(a, b, &result); break;
    case OP_MULTIPLY: overflow = __builtin_mul_overflow(a, b, &result); break;
    case OP_POWER: overflow = power_overflows(a, b, &result); break;
    default:
        if (b == 0) run_fail(run, "division by zero");
        if (b == -1) { /* C cannot divide INT64_MIN by it. */
            overflow = op == OP_FLOOR_DIVIDE && __builtin_mul_overflow(a, b, &result);
        } else {
            bool rounded_up = a % b && (a < 0) != (b < 0);
            result = op == OP_FLOOR_DIVIDE ? a / b - rounded_up : a % b + (rounded_up ? b : 0);
        }
    }
    if (overflow) run_fail(run, "an integer does not fit in 64 bits");
    return make_int(result);
}

static double operate_on_reals(Run *run, Operator op, double a, double b) {
    switch (op) {
    case OP_ADD: return a + b;
    case OP_SUBTRACT: return a - b;
    case OP_MULTIPLY: return a * b;
    case OP_POWER:
        if (!isfinite(pow(a, b))) run_fail(run, "the power is not a finite real number");
        return pow(a, b);
    default: break;
    }
    if (b == 0) run_fail(run, "division by zero");
    if (op == OP_DIVIDE) return a / b;
    double rest = fmod(a, b);
    bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
    if (op == OP_MODULO) return copysign(rest + (rounded_up ? b : 0), b);
    return copysign(round((a - rest) / b) - rounded_up, a / b);
}

static bool is_joinable(Value value) { return value.kind >= KIND_STRING && value.kind <= KIND_TUPLE; }

static Value calculate(Run *run, Operator op, Value a, Value b) {
    static const char *const symbols[] = {"+", "-", "*", "/", "//", "%", "**"};
    if (is_integer(a) && is_integer(b) && op != OP_DIVIDE && (op != OP_POWER || b.integer >= 0))
        return operate_on_integers(run, op, a.integer, b.integer);
    if (is_number(a) && is_number(b)) return make_float(operate_on_reals(run, op, as_real(a), as_real(b)));
    if (op == OP_ADD && a.kind == b.kind && is_joinable(a)) {
        if (a.markup || b.markup) return value_concatenate(run, value_escape(run, a), value_escape(run, b));
        return value_concatenate(run, a, b);
    }
    if (op == OP_MULTIPLY && is_joinable(a) && is_integer(b)) return repeat(run, a, b.integer);
    if (op == OP_MULTIPLY && is_integer(a) && is_joinable(b)) return repeat(run, b, a.integer);
    if (op == OP_MODULO && a.kind == KIND_STRING) return text_percent(run, a, b);
    need_defined(run, a);
    need_defined(run, b);
    run_fail(run, "cannot compute %s %s %s", value_type_name(a), symbols[op], value_type_name(b));
}

Value value_operate(Run *run, Operator op, Value a, Value b) {
    switch (op) {
    case OP_EQUAL: return make_bool(value_equal(run, a, b));
    case OP_NOT_EQUAL: return make_bool(!value_equal(run, a, b));
    case OP_LESS: return make_bool(value_less(run, a, b));
    case OP_LESS_EQUAL: return make_bool(value_less(run, a, b) || value_equal(run, a, b));
    case OP_GREATER: return make_bool(value_less(run, b, a));
    case OP_GREATER_EQUAL: return make_bool(value_less(run, b, a) || value_equal(run, a, b));
    case OP_IN: return make_bool(value_contains(run, b, a));
    case OP_NOT_IN: return make_bool(!value_contains(run, b, a));
    case OP_JOIN:
        a = value_to_string(run, a);
        a.markup = false;
        return value_concatenate(run, a, value_to_string(run, b));
    default: return calculate(run, op, a, b);
    }
}

Value value_negate(Run *run, Value value) {
    if (value.kind == KIND_FLOAT) return make_float(-value.real);
    return operate_on_integers(run, OP_SUBTRACT, 0, need_int(run, value));
}
