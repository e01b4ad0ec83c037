/* fo_step, from the top: settings, then each parameter, then all of them together, then the run. */
#include "step/step.h"

#define X(type, name, off, most) {#name, off, most},
const fo_setting fo_settings[] = {FO_STAGES(X){"master_weights", 0, INFINITY},
                                  {"stochastic_rounding", 0, INFINITY}};
#undef X

fo_operand_sets fo_group_operands(const double *stages, const fo_step_group *group) {
    const fo_rule *rule = fo_rules[group->rule];
    fo_operand_sets sets = {0};
    unsigned updated = 0, all = FO_BIT(FO_PARAM);
    for (int operand = FO_STATE; operand < FO_WINDOW_CALLS; operand++) {
        const fo_state_traits *traits = &rule->operand[operand];
        if ((operand >= FO_ACCUMULATOR && operand < FO_ARRAYS) || !fo_operand_key(rule, operand))
            continue;
        if ((!traits->only_with || is_set(&group->options, traits->only_with)) &&
            !(traits->only_without && is_set(&group->options, traits->only_without)))
            updated |= FO_BIT(operand);
        if (traits->only_for == FO_VECTORS) sets.only_vectors |= FO_BIT(operand);
        if (traits->only_for == FO_MATRICES_OR_MORE) sets.only_matrices |= FO_BIT(operand);
    }
    if (group->storage[FO_MASTER_WEIGHTS] != 0) {
        all |= sets.only_16_bits = FO_BIT(FO_MASTER);
    } else if (group->storage[FO_STOCHASTIC_ROUNDING] != 0) {
        sets.only_16_bits = FO_BIT(FO_STEP) & ~updated; /* it seeds the noise */
        updated |= FO_BIT(FO_STEP);
    }
    if (stages[FO_STAGE_accumulation_steps] > 1) {
        all |= FO_BIT(FO_WINDOW_CALLS);
        updated |= FO_BIT(FO_ACCUMULATOR) | FO_BIT(FO_WINDOW_GRADS);
    }
    if (stages[FO_STAGE_ema_decay] >= 0) all |= FO_BIT(FO_AVERAGE) | FO_BIT(FO_AVERAGE_STEP);
    const unsigned counts = FO_BIT(FO_STEP) | FO_BIT(FO_WINDOW_CALLS) | FO_BIT(FO_WINDOW_GRADS) |
                            FO_BIT(FO_AVERAGE_STEP);
    const unsigned kept = is_set(&group->options, FO_GIVEN_STEP) ? ~counts : ~0U;
    sets.of_role[FO_AVERAGED] = all & kept;
    sets.of_role[FO_ACCUMULATING] = (all | updated) & kept;
    sets.of_role[FO_HAS_GRAD] = sets.of_role[FO_ACCUMULATING] | FO_BIT(FO_GRAD);
    return sets;
}

/* Checks the stages, and gives the operands that the step may write. */
static unsigned check_stages(const fo_work *step) {
    const fo_description *given = step->given;
    bool any_stage = false;
    for (int i = 0; i < FO_STAGE_COUNT; i++) {
        const double value = given->stages[i];
        if (!(value <= fo_settings[i].most && (value >= 0 || fo_settings[i].off < 0)))
            REFUSE(step, FO_BAD_TENSOR, -1, "%s is out of range: %g", fo_settings[i].name, value);
        any_stage |= value != fo_settings[i].off && i != FO_STAGE_skip_nonfinite;
    }
    int32_t keeping = 0;
    for (int32_t i = 0; i < given->group_count; i++) {
        const fo_rule *rule = fo_rules[given->groups[i].rule];
        if (rule->traits & FO_KEEPS_PARAMS) keeping++;
        if ((rule->traits & FO_KEEPS_PARAMS) && any_stage)
            REFUSE(step, FO_BAD_TENSOR, -1, "the rule '%s' takes no stages but skip_nonfinite",
                   rule->name);
    }
    const bool keeps_grads = !given->grad_scale || given->stages[FO_STAGE_keep_grads] != 0;
    return ~((keeps_grads ? FO_BIT(FO_GRAD) : 0) |
             (keeping == given->group_count ? FO_BIT(FO_PARAM) : 0));
}

void fo_step(const fo_description *description) {
    fo_work step = {.given = description,
                    .end = &step.tables,
                    .hashes = {0xD1342543DE82EF95U, 0xD1342543DE82EF95U}};
    const unsigned written = check_stages(&step);
    for (int32_t position = 0; position < description->param_count; position++) {
        fo_param param;
        SERVICE(&step, describe, position, written, &param);
        fo_add_param(&step, fo_table_for(&step, position, &param, written), position, &param);
    }
    fo_check_overlap(&step);
    fo_add_carriers(&step);
    fo_run(&step);
}
