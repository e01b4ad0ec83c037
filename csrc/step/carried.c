/* Options that a step advances for a whole group, such as a count. Only the device knows whether a
 * step counted, so they advance there: in jobs of their own, after all that read them. */
#include "step/step.h"

static void check_shared(const fo_work *step, const fo_step_group *first,
                         const fo_step_group *group) {
    const fo_rule *rule = fo_rules[group->rule];
    for (int i = rule->first_shared; i && i < fo_first_carried(rule->traits); i++)
        if (group->options.value[i] != first->options.value[i])
            REFUSE(step, FO_BAD_OPTION, -1,
                   "%s must be the same in all parameter groups, but is %g and %g",
                   fo_option_name(rule, i), first->options.value[i], group->options.value[i]);
}

/* An empty tensor stands for the group. Its options' sources are where the results go. */
static void add_carrier(fo_work *step, fo_table *table, fo_step_group *group) {
    const fo_rule *rule = fo_rules[group->rule];
    fo_group options = fo_fetch_options(step, table, group->options);
    for (int i = fo_first_carried(rule->traits); fo_option_name(rule, i); i++) {
        if (!options.source[i]) options.source[i] = &group->options.value[i];
        options.source_format[i] = FO_F64;
    }
    *APPEND(step, table->tensors) = (fo_tensor){.group = table->groups.count, .format = {FO_F64}};
    *APPEND(step, table->groups) = options;
}

void fo_add_carriers(fo_work *step) {
    const fo_description *given = step->given;
    fo_table **const first_table = step->end;
    for (int32_t i = 0; given->home && i < given->group_count; i++) {
        fo_step_group *group = &given->groups[i], *first = given->groups;
        const unsigned traits = fo_rules[group->rule]->traits;
        if (!fo_first_carried(traits)) continue;
        if (traits & FO_SUMS_OVER_ALL) {
            while (first->rule != group->rule) first++;
            check_shared(step, first, group);
            if (group != first) continue;
        }
        fo_table *table = *first_table;
        while (table && table->rule != group->rule) table = table->next;
        if (!table)
            table = fo_add_table(
                step, (fo_table){.device = given->home, .rule = group->rule, .carries = true});
        add_carrier(step, table, group);
    }
}

void fo_run_carriers(const fo_work *step, fo_table *table) {
    fo_stages *stages = &table->job.stages;
    /* All parameters are in one window, so any of them shows whether this call closed it. */
    const fo_table *witness = step->tables;
    if (stages->accumulation_steps > 1) {
        if (witness->carries) return;
        const fo_tensor *tensor = &witness->tensors.items[0];
        stages->window_calls = tensor->data[FO_WINDOW_CALLS];
        stages->window_format = tensor->format[FO_WINDOW_CALLS];
    }
    if (stages->window_calls && witness->device != table->device) {
        void *copy = SERVICE(step, allocate, table->device, sizeof(double));
        SERVICE(step, copy, table->device, copy, witness->device, stages->window_calls,
                (size_t)format_bytes(stages->window_format));
        stages->window_calls = copy;
    }
    SERVICE(step, enter, table->device);
    fo_check_launch(step, table->device, fo_carry(&table->job));
}
