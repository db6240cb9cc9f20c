const int worker = int(thread_position_in_threadgroup.x);
const int job = int(threadgroup_position_in_grid.x);
if (job == last_group && worker > last_thread) return;
const kiln_index item = kiln_index(job) * {{ threads }} + worker;
