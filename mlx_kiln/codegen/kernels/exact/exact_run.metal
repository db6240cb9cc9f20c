{# A thread for each run, lane and group. Groups vary fastest, since they are neighbours in memory. #}
%% include "item.metal"
const int segment = int(item % segments);
const int lane = int(item / segments % {{ cpu_lanes }});
const kiln_index run = item / segments / {{ cpu_lanes }};
const kiln_index vectors = kiln_index(positions) * {{ width }} / {{ 2 * cpu_lanes }};
