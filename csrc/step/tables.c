/* Partitions a step: a table for each device, rule and way of sharding, or for each batch of
 * matrices if the rule multiplies them. */
#include "step/step.h"

void *fo_grow(const fo_work *step, const void *items, int32_t *capacity, int32_t wanted,
              size_t size) {
    void *grown = SERVICE(step, allocate, NULL, (size_t)wanted * size);
    if (items) memcpy(grown, items, (size_t)*capacity * size);
    *capacity = wanted;
    return grown;
}

static bool takes(const fo_table *table, const fo_param *param, int32_t rule,
                  const fo_batch *batch) {
    return table->device == param->device && table->rule == rule && table->split == param->split &&
           table->counted == param->counted &&
           (batch ? fo_same_batch(&table->batch, batch) : !table->batch.group);
}

fo_table *fo_add_table(fo_work *step, fo_table table) {
    fo_table *added = *step->end = SERVICE(step, allocate, NULL, sizeof table);
    *added = table;
    step->end = &added->next;
    step->table_count++;
    return added;
}

static fo_table *new_table(fo_work *step, int32_t position, const fo_param *param,
                           const fo_batch *batch, unsigned written) {
    fo_table *table = fo_add_table(step, (fo_table){.device = param->device,
                                                    .rule = step->given->groups[param->group].rule,
                                                    .split = param->split,
                                                    .counted = param->counted,
                                                    .written = written,
                                                    .last_group = -1});
    if (batch) table->batch = *batch;
    /* Most steps have one table, which then never has to grow. */
    if (!batch && step->table_count == 1) {
        RESERVE(step, table->tensors, step->given->param_count - position);
        RESERVE(step, table->positions, step->given->param_count - position);
    }
    return table;
}

fo_group fo_fetch_options(const fo_work *step, const fo_table *table, fo_group options) {
    for (int i = 0; i < FO_MAX_OPTIONS; i++)
        if (options.source[i])
            options.source[i] =
                SERVICE(step, fetch, options.source[i], table->device, options.source_format[i]);
    return options;
}

/* Neighbours with equal options share an entry. */
static void use_options(const fo_work *step, fo_table *table, const fo_step_group *group) {
    fo_group options = fo_fetch_options(step, table, group->options);
    options.stochastic_rounding =
        group->storage[FO_STOCHASTIC_ROUNDING] != 0 && group->storage[FO_MASTER_WEIGHTS] == 0;
    const size_t bytes = offsetof(fo_group, stochastic_rounding) + sizeof(bool);
    if (!table->groups.count ||
        memcmp(&table->groups.items[table->groups.count - 1], &options, bytes) != 0)
        *APPEND(step, table->groups) = options;
}

static fo_table *open_table(fo_work *step, int32_t position, const fo_param *param,
                            const fo_batch *batch, unsigned written) {
    const int32_t rule = step->given->groups[param->group].rule;
    fo_table **link = &step->open;
    while (*link && !takes(*link, param, rule, batch)) link = &(*link)->next_open;
    fo_table *table = *link;
    if (table) *link = table->next_open;
    if (!table || (batch && fo_batch_is_full(table)))
        table = new_table(step, position, param, batch, written);
    table->next_open = step->open;
    return step->open = table;
}

__attribute__((noinline)) static fo_table *find_table(fo_work *step, int32_t position,
                                                      fo_param *param, unsigned written) {
    const fo_step_group *group = &step->given->groups[param->group];
    const bool external = fo_rules[group->rule]->kind == FO_EXTERNAL_DIRECTION;
    /* An empty shard still takes part in joining its matrix. */
    const bool batched = external && (param->operands & FO_BIT(FO_STATE)) &&
                         (param->split || param->view[FO_PARAM].count);
    fo_batch batch;
    if (batched) batch = fo_batch_of(step, position, param);
    fo_table *table = open_table(step, position, param, batched ? &batch : NULL, written);
    if (external) fo_join_batch(step, table, position, param);
    if (table->last_group != param->group) use_options(step, table, group);
    table->last_group = param->group;
    return table;
}

fo_table *fo_table_for(fo_work *step, int32_t position, fo_param *param, unsigned written) {
    fo_table *last = step->open;
    if (last && last->last_group == param->group &&
        fo_rules[last->rule]->kind != FO_EXTERNAL_DIRECTION && takes(last, param, last->rule, NULL))
        return last;
    return find_table(step, position, param, written);
}
