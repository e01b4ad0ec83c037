/* Puts what is wrong with a step into words. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "step/step.h"

const char *fo_text(const fo_work *step, const char *format, ...) {
    enum { LONGEST = 512 };
    char *text = SERVICE(step, allocate, NULL, LONGEST);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, LONGEST, format, arguments); // NOLINT(clang-analyzer-*)
    va_end(arguments);
    return text;
}

const char *fo_shape_text(const fo_work *step, const int64_t *sizes, int32_t dims) {
    const char *text = "";
    for (int32_t i = 0; i < dims; i++)
        text = fo_text(step, "%s%s%" PRId64, text, i ? ", " : "", sizes[i]);
    return fo_text(step, "[%s]", text);
}

const char *fo_operand_text(const fo_work *step, int32_t rule, int operand) {
    if (operand < FO_STATE) return operand == FO_PARAM ? "the parameter" : "the gradient";
    return fo_text(step, "state '%s'", fo_operand_key(fo_rules[rule], operand));
}

void fo_refuse(const fo_work *step, fo_problem problem) {
    SERVICE(step, refuse, &problem);
    abort();
}

void fo_check_launch(const fo_work *step, const fo_device *device, fo_error error) {
    if (error) REFUSE(step, FO_FAILED, -1, "a launch on %s failed: %s", device->name, error);
}
