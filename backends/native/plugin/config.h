// What the plugin offers in this process. backends/plugin.py writes it to the file that
// HYBRID_PLUGIN_CONFIG names, an entry to a line:
//
//   folder PATH                           where the counters are published
//   domain NAME NODE CAPACITY CPU...      NODE is -1 for memory from any node
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace hybrid {

struct DomainConfig {
    std::string name;
    int node = -1;
    size_t capacity_bytes = 0;
    std::vector<int> cpus;
};

struct Config {
    std::string folder;
    std::vector<DomainConfig> domains;
};

// Empty if the variable is not set.
const Config& config();

}  // namespace hybrid
