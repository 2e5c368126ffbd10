#include "core/sol_workspace.h"

#include "rules/sol.h"

namespace foveal::core {
namespace {

// Calls visit(view, heads, tokens, channels, bytes of an element, whether the tokens are innermost) for each array.
void for_each_array(auto& p, auto visit) {
  const int blocks = p.list.width, q_blocks = rules::sol_blocks(p.max_q_len),
            bytes = rules::bytes_of(p.features.element);
  visit(p.sol.keys, p.kv_heads, blocks, p.dim, bytes, false);
  visit(p.sol.values, p.kv_heads, blocks, p.v_dim, bytes, false);
  visit(p.sol.means, p.kv_heads, blocks, p.dim, 4, true);
  visit(p.sol.variances, p.kv_heads, 1, p.dim, 4, false);
  visit(p.sol.log_sizes, 1, blocks, 1, 4, true);
  visit(p.sol.exact, p.heads, q_blocks, ceil_div(blocks, 32), 4, false);
  visit(p.list.entries, p.heads, q_blocks, blocks, 4, false);
  visit(p.list.counts, p.heads, q_blocks, 1, 4, true);
}

}  // namespace

double sol_workspace_bytes(const rules::Problem& p) {
  double total = 0;
  for_each_array(p, [&](const rules::View&, int heads, int tokens, int channels, i64 bytes, bool tokens_first) {
    const i64 row = round_up<i64>((tokens_first ? tokens : channels) * bytes, 16);
    total += double(row) * (tokens_first ? channels : tokens) * heads * p.batch;
  });
  return total;
}

void place_sol_workspace(rules::Problem& p, char* memory) {
  for_each_array(p, [&](rules::View& view, int heads, int tokens, int channels, i64 bytes, bool tokens_first) {
    const i64 row = round_up<i64>((tokens_first ? tokens : channels) * bytes, 16);
    const i64 head = row * (tokens_first ? channels : tokens);
    view = {memory, heads * head, tokens_first ? bytes : row, head, tokens_first ? row : bytes};
    memory += p.batch * view.batch;
  });
}

}  // namespace foveal::core
