(func $map_0 (param $args i32) (param $g0 i32) (param $g1 i32) (param $g2 i32) (local $thread i32) (local $a0 i32)(local $a1 i32)(local $a2 i32)(local $v3 i32)(local $v4 i32)(local $v5 i32)(local $v6 i32)(local $v7 i32)(local $v8 i32)(local $v9 i32)(local $v10 i32)(local $v13 i32)(local $v14 i32)(local $v15 i32)(local $v16 i32)(local $v17 i32)(local $v24 i32)
local.get $args i32.load offset=0 local.set $a0
local.get $args i32.load offset=4 local.set $a1
local.get $args i32.load offset=8 local.set $a2
loop
local.get $thread local.set $v3
i32.const 3 local.set $v4
local.get $v3 local.get $v4 i32.lt_u local.set $v5
local.get $v5 if
local.get $a1 local.get $v3 i32.const 2 i32.shl i32.add i32.load offset=0 local.set $v6
local.get $v6  local.set $v7
i32.const 0 local.set $v8
local.get $v7 local.get $v8 local.get $v7 local.get $v8 i32.gt_s select local.set $v9
local.get $v9  local.set $v10
i32.const 9 local.set $v13
local.get $v10 local.get $v13 local.get $v10 local.get $v13 i32.lt_u select local.set $v14
local.get $a0 local.get $v14 i32.const 2 i32.shl i32.add i32.load offset=0 local.set $v15
local.get $v15  local.set $v16
local.get $v16 local.get $v7 i32.xor local.set $v17
local.get $v17  local.set $v24
local.get $a2 local.get $v3 i32.const 2 i32.shl i32.add local.get $v24 i32.store offset=0
end
local.get $thread i32.const 1 i32.add local.tee $thread i32.const 128 i32.lt_u br_if 0 end
)
(func (export "map_0") (param $args i32) (param $g0 i32) (param $g1 i32) (param $g2 i32) (local $x i32) (local $y i32) (local $z i32)
local.get $g0 i32.eqz local.get $g1 i32.eqz i32.or local.get $g2 i32.eqz i32.or br_if 0
loop i32.const 0 local.set $y loop i32.const 0 local.set $x loop
local.get $args local.get $x local.get $y local.get $z call $map_0
local.get $x i32.const 1 i32.add local.tee $x local.get $g0 i32.lt_u br_if 0 end
local.get $y i32.const 1 i32.add local.tee $y local.get $g1 i32.lt_u br_if 0 end
local.get $z i32.const 1 i32.add local.tee $z local.get $g2 i32.lt_u br_if 0 end
)
